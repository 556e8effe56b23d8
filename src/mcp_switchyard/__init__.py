"""A reverse proxy and API gateway for MCP servers."""
