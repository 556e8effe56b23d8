"""Three small MCP servers, and a gateway in front of them."""
