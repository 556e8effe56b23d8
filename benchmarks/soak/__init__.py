"""Marked calls through three gateways while upstreams fail, and gateways reload and restart."""
