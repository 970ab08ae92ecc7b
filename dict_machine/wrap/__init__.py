"""The gate in front of another MCP server."""
