"""The MCP Inspector, which the workshop uses. It has no model: each command is one request.

It needs Node.js 22 or later, so it is installed apart from the coding clients:

    npm install --prefix tests/clients --no-save @modelcontextprotocol/inspector@2.19.0
"""

from .drivers import INSTALL, Client

PACKAGE = "@modelcontextprotocol/inspector@2.19.0"


class Inspector(Client):
    name, command, api = "inspector", "mcp-inspector", None

    def __init__(self, folder):
        installed = (INSTALL / "node_modules/.bin" / self.command).exists()
        assert installed, f"First run: npm install --prefix {INSTALL} --no-save {PACKAGE}"
        super().__init__(folder)

    def set_up(self):
        self.env |= {
            "MCP_INSPECTOR_SECRET_STORE": "memory",  # Not the developer's keychain.
            "MCP_AUTO_OPEN_ENABLED": "false",
            "NODE_USE_ENV_PROXY": "1",  # Or Node.js would go round the proxy.
            "NODE_NO_WARNINGS": "1",  # It calls that setting experimental.
            "NO_UPDATE_NOTIFIER": "1",
        }
