"""`magellax bench`: speed, beside a peer measured in the same run."""
