"""The admin listener: metrics, health, status."""
