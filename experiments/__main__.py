from magellax.experiments.cli import main

raise SystemExit(main())
