"""The real filesystem server, wrapped, in the real coding clients. It needs tests/node too."""

import base64
import json
import re
from contextlib import closing

import pytest
from support import bodies, verified
from upstreams import PNG, filesystem_server, wrap

from clients import CLIENTS, Call
from clients.apis import OpenAI

pytestmark = pytest.mark.clients


@pytest.fixture(params=CLIENTS)
def client(request, tmp_path):
    with closing(CLIENTS[request.param](tmp_path)) as client:
        yield client


def look_up(client, server, tools):
    """The calls with which a model gets the descriptions that its client holds back at first."""
    if client.name == "claude-code":
        names = [client.mcp(server, tool).name for tool in tools]
        return Call("ToolSearch", {"query": f"select:{','.join(names)}"})
    if client.name == "codex":
        return Call("tool_search", {"query": " ".join([server, *tools])})
    return client.shell("true")


@pytest.fixture(autouse=True)
def tool_search_for_codex(monkeypatch):
    """In OpenAI's API, a search for tools is a kind of call of its own."""

    def item(call_id, call, usual=OpenAI.item):
        if call.name != "tool_search":
            return usual(call_id, call)
        search = {"type": "tool_search_call", "execution": "client"}
        return search | {"call_id": call_id, "arguments": call.arguments}

    monkeypatch.setattr(OpenAI, "item", item)


@pytest.mark.parametrize("per_action", [False, True], ids=["step", "tool-per-action"])
def test_a_wrapped_server_reads_shows_an_image_and_edits_after_a_yes(client, tmp_path, per_action):
    agent, store = tmp_path / "files_gate.py", client.home / ".files-gate"
    menu, picture = client.project / "menu.txt", client.project / "dot.png"
    menu.write_text("latte\n\nmocha\n")
    picture.write_bytes(PNG)
    wrap(agent, filesystem_server(client.project))
    flags = ["--no-ask", *["--tool-per-action"] * per_action]
    entry = client.python(agent, "config", client.name)
    if client.name == "codex":  # Headless, it cancels any tool that may do harm.
        entry += 'default_tools_approval_mode = "approve"\n'
    client.add_servers(entry.replace('"serve",', json.dumps(["serve", *flags])[1:-1] + ","))

    def take(action, **inputs):
        if per_action:
            return client.mcp("files-gate", action, **inputs)
        return client.mcp("files-gate", "step", action=action, inputs=inputs)

    edit = take("edit_file", path=str(menu), edits=[{"oldText": "\nmocha\n", "newText": ""}])

    def approve_and_repeat(results):
        seq = int(re.search(r'"approval": ?(\d+)', results[-1])[1])
        assert menu.read_text() == "latte\n\nmocha\n"
        code = f"import files_gate as f\nwith f.MACHINE.open() as g: g.approve({seq}, by='test')"
        client.python("-c", f"import sys; sys.path.append({str(tmp_path)!r})\n{code}")
        return edit

    tools = ["edit_file", "get_file_info"] if per_action else ["step"]
    script = client.run(
        "Take mocha off the menu.",
        [
            look_up(client, "files-gate", tools),
            [take("read_text_file", path=str(menu)), take("list_allowed_directories")],
            take("read_media_file", path=str(picture)),
            edit,
            approve_and_repeat,
        ],
    )
    assert r"latte\n\nmocha" in script.results[-5]
    assert "Allowed directories" in script.results[-4]
    assert script.saw(base64.b64encode(PNG).decode())
    assert "awaiting_approval" in script.results[-2]
    assert menu.read_text() == "latte\n"
    assert bodies(store)[-1]["action"] == "edit_file"
    assert verified(store)["ok"]
    offered = json.dumps(script.requests[1])  # Before any reply of the gate's.
    for told in "Text to replace with", "Retrieve detailed metadata":
        assert told in offered
