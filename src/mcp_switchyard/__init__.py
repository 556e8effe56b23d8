"""A reverse proxy and API gateway for MCP servers."""

__version__ = "0.1.0"
