"""The study of samplers for a trainer of one's own."""
