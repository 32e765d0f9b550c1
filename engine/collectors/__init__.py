"""Collectors: how experience is gathered and evaluated."""
