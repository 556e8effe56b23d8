"""MCP's messages, versions, methods, framing and errors. No I/O."""
