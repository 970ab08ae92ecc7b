"""An SDK server that does nothing: the floor under any server's cost. Add `http` for HTTP."""

import sys

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server


async def list_tools(context, params):
    return types.ListToolsResult(tools=[types.Tool(name="step", input_schema={"type": "object"})])


async def call_tool(context, params):
    return types.CallToolResult(content=[types.TextContent(type="text", text="{}")])


async def serve_stdio(server):
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


def serve_http(server):
    import socket

    import uvicorn

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", file=sys.stderr, flush=True)
        config = uvicorn.Config(server.streamable_http_app(json_response=True), log_level="warning")
        uvicorn.Server(config).run([listener])


idle = Server("idle", on_list_tools=list_tools, on_call_tool=call_tool)
if "http" in sys.argv:
    serve_http(idle)
else:
    anyio.run(serve_stdio, idle)
