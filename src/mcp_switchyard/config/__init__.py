"""Typed settings, and loading them from YAML."""
