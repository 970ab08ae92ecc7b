"""Drive the real Claude Code, Gemini CLI and Codex against a scripted model, with no account.

    npm install --prefix tests/clients && npm install --prefix tests/node && pytest -m clients

It needs Node.js 20, git and tmux.
COFFEE_TEST_CLIENTS names another folder with such an install.
Each client gets a new home, an empty project, an environment built from nothing, a dummy key, and
a proxy that refuses every host. A test takes each in turn:

    @pytest.fixture(params=CLIENTS)
    def client(request, tmp_path):
        with closing(CLIENTS[request.param](tmp_path)) as client:
            yield client

Set it up as its user would. Files go in `client.project` and `client.home`:

    client.add_servers(client.python(COFFEE, "config", client.name))
    client.add_hooks({"PostToolUse": [...]})
    client.trust_hooks()                  # after anything else has written hooks

Play a script headless (model.py says what a script may hold):

    script = client.run("Fix it.", [client.shell("make"), client.read("a.c"), "Fixed."])
    script.results, script.saw("a hook's advice"), script.requests, script.output

Or in the terminal interface:

    script = client.model.script("Fix it.", [client.shell("make"), "Fixed."])
    with client.terminal() as terminal:
        terminal.enter("Fix it.")
        terminal.wait_for("Fixed.")       # also press("Down", "Enter") and screen()

Every client has these calls, and `Call(name, arguments)` makes any other:

    shell(command)    background(command)    read(file)    edit(file, old_line, new_line)
    mcp(server, tool, **arguments)

`*client.delegate(brief)` in a script starts a subagent and waits for it. Give the subagent its own
with `client.model.script(brief, [..., client.report(text)])`.
"""

from .drivers import ClaudeCode, Codex, Gemini
from .model import DONE, Call

CLIENTS = {client.name: client for client in (ClaudeCode, Gemini, Codex)}

__all__ = ["CLIENTS", "DONE", "Call"]
