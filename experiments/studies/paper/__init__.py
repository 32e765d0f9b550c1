"""The experiments of MAGELLAN (Gaven et al., 2025)."""
