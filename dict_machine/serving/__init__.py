"""The gate as an MCP server: requests, transports, and all that a model or a client is shown."""
