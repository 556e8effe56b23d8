"""Wiring, listeners, signals and reload."""
