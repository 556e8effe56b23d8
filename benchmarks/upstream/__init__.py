"""An MCP server of either era, cheap enough to share a core with the load generator."""
