"""Translation between the modern and the legacy protocol. No I/O, no clock."""
