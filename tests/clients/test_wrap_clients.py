"""The real filesystem server, wrapped, in the real coding clients. It needs tests/node too."""

import base64
import json
import re
from contextlib import closing
from functools import partial

import pytest
from support import bodies, verified
from upstreams import PNG, approve, edit, filesystem_server, wrap

from clients import CLIENTS, Call
from clients.apis import OpenAI
from clients.drivers import merge_into

pytestmark = pytest.mark.clients
YES = {"claude-code": ["Space", "Down", "Enter"], "codex": ["Up", "Enter"]}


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


def connect(client, file):
    """Wrap the server, and add the entry that `config` prints. It returns the gate's store."""
    server = filesystem_server(client.project)
    wrap(file, server)
    edit(file, re.search(r'"files-gate-\w+"', file.read_text())[0], '"files-gate"')
    entry = client.python(file, "config", client.name, "--", *server)
    if client.name == "codex":  # Headless, it cancels any tool that may do harm.
        entry += 'default_tools_approval_mode = "approve"\n'
    if client.name == "claude-code":
        allowed = {"permissions": {"allow": ["mcp__files-gate"]}}
        merge_into(client.home / ".claude/settings.json", allowed)
    client.add_servers(entry)
    return client.home / ".files-gate"


def test_a_wrapped_server_reads_shows_an_image_and_edits_once_approved(client, tmp_path):
    file, take = tmp_path / "files_gate.py", partial(client.mcp, "files-gate")
    menu, picture = client.project / "menu.txt", client.project / "dot.png"
    menu.write_text("latte\n\nmocha\n")
    picture.write_bytes(PNG)
    store = connect(client, file)
    change = take("edit_file", path=str(menu), edits=[{"oldText": "\nmocha\n", "newText": ""}])

    def approve_and_repeat(results):
        assert menu.read_text() == "latte\n\nmocha\n"
        approve(file, store, results[-1])
        return change

    script = client.run(
        "Take mocha off the menu.",
        [
            look_up(client, "files-gate", ["edit_file", "get_file_info"]),
            [take("read_text_file", path=str(menu)), take("list_allowed_directories")],
            take("read_media_file", path=str(picture)),
            change,
            approve_and_repeat,
        ],
    )
    assert "mocha" in script.results[-5]
    assert "Allowed directories" in script.results[-4]
    assert script.saw(base64.b64encode(PNG).decode())
    assert "-mocha" in script.results[-1]
    assert menu.read_text() == "latte\n"
    assert verified(store)["ok"]
    offered = json.dumps(script.requests[1])  # Before any reply of the gate's.
    for told in "Text to replace with", "Retrieve detailed metadata":
        assert told in offered


@pytest.mark.parametrize("client", YES, indirect=True)
def test_the_person_approves_a_wrapped_write_in_the_clients_dialog(client, tmp_path):
    store = connect(client, tmp_path / "files_gate.py")
    write = client.mcp("files-gate", "write_file", path="menu.txt", content="tea")
    script = client.model.script("Write the menu.", [write, "It is written."])
    with client.terminal() as terminal:
        terminal.enter("Write the menu.")
        screen = terminal.wait_for("esc to cancel")
        assert 'path="menu.txt"' in screen
        assert "node" in screen  # The upstream's program.
        assert not (client.project / "menu.txt").exists()
        terminal.press(*YES[client.name])
        terminal.wait_for("It is written.")
    assert "Successfully wrote" in script.results[-1]
    assert (client.project / "menu.txt").read_text() == "tea"
    assert [body.get("phase") for body in bodies(store)] == ["request", "approval", "intent", None]
