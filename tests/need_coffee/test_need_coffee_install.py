"""install, uninstall, doctor and config, on real settings files."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from need_coffee_support import RELEASES, ROOT, SCRIPT, cli, keep_real_clients_out, report, sql

import need_coffee

FILES = {  # for the hooks, and for the server
    "claude-code": (".claude/settings.json", ".claude.json"),
    "codex": (".codex/hooks.json", ".codex/config.toml"),
    "gemini": (".gemini/settings.json", ".gemini/settings.json"),
    "cursor": (".cursor/hooks.json", ".cursor/mcp.json"),
}
COPIES = dict.fromkeys(FILES, "need_coffee.py") | {"codex": "my-coffee.py", "gemini": "a coffee.v2"}
LINT = {"type": "command", "command": "lint hook --client claude-code"}
THEIRS = {
    "theme": "café",
    "cut": "\ud83d",
    "hooks": {"PostToolUse": [{"hooks": [LINT]}], "Stop": []},
}
THEIR_TOML = '# mine\r\nmodel = "m"\r\n\r\n[mcp_servers.other]\r\ncommand = "x"  # why'
each_client = pytest.mark.parametrize("client", FILES)


@pytest.fixture(autouse=True)
def no_real_client(monkeypatch, tmp_path):
    keep_real_clients_out(monkeypatch)
    monkeypatch.chdir(tmp_path)


def write(file, content):
    path = Path.home() / file
    path.parent.mkdir(exist_ok=True)
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def load(file):
    return (tomllib if file.endswith(".toml") else json).loads(
        (Path.home() / file).read_text("utf-8")
    )


def everything(folder=None):
    return {
        path: path.read_bytes() for path in (folder or Path.home()).rglob("*") if path.is_file()
    }


def install(client, enforce=False):
    need_coffee.install(client, enforce, stop=False, project=False)


def uninstall(client):
    need_coffee.uninstall(client, project=False)


@each_client
def test_one_copy_goes_in_and_the_same_bytes_come_back(client, capsys):
    hooks, server = FILES[client]
    write(server, THEIR_TOML if client == "codex" else {"mcpServers": {"other": {"command": "x"}}})
    path = write(hooks, THEIRS)
    before = everything()
    install(client)
    assert re.search(rf"(?m)^\+ +.command.*hook --client {client}", capsys.readouterr().out)
    once = everything()
    install(client)
    assert everything() == once
    assert "Changed" not in capsys.readouterr().out
    install(client, enforce=True)
    moments = need_coffee.CLIENTS[client]["moments"]
    assert path.read_text("utf-8").count(f"hook --client {client} --enforce") == len(moments)
    assert path.read_text("utf-8").count("-IS") == len(moments)
    assert (load(hooks)["theme"], load(hooks)["hooks"]["PostToolUse"][0]) == (
        "café",
        {"hooks": [LINT]},
    )
    assert "need-coffee" in load(server)["mcp_servers" if client == "codex" else "mcpServers"]
    assert Path(f"{path}.need-coffee.bak").read_bytes() == before[path]
    uninstall(client)
    assert everything() == before


@each_client
@pytest.mark.slow
def test_a_project_gets_its_own_files_and_is_left_bare(client, tmp_path):
    cli("install", client, "--project", "--stop")
    assert "--enforce --stop" in (tmp_path / FILES[client][0]).read_text()
    assert not everything()
    cli("uninstall", client, "--project")
    assert not everything(tmp_path)


def test_what_changed_since_the_install_survives_the_uninstall():
    hooks, server = FILES["codex"]
    write(server, THEIR_TOML)
    install("codex")
    later = '\n[mcp_servers.need-coffee.env]\nA = "1"\n\n# theirs\n[tui]\nkeys = [\n  1,\n]\n'
    write(server, (Path.home() / server).read_bytes().decode().replace("true", "false") + later)
    settings = load(hooks)
    settings["hooks"]["Stop"][0]["hooks"].append(LINT)
    write(hooks, settings)
    install("codex")
    entry = load(server)["mcp_servers"]["need-coffee"]
    assert (entry["required"], entry["env"]) == (True, {"A": "1"})
    uninstall("codex")
    assert load(hooks) == {"hooks": {"Stop": [{"hooks": [LINT]}]}}
    assert load(server) == tomllib.loads(THEIR_TOML) | {"tui": {"keys": [1]}}
    assert "# theirs" in (Path.home() / server).read_text()


@pytest.mark.parametrize("version", RELEASES)
def test_a_pasted_set_up_is_replaced_where_it_stands(version):
    printed = (RELEASES[version] / "config.txt").read_text()
    settings, servers = map(json.loads, re.split("# Merge into .*", printed)[1:])
    by_hand = {"hooks": [{"type": "command", "command": "need-coffee hook --client=claude-code"}]}
    settings["hooks"]["PostToolUse"] += [{"hooks": [LINT]}, by_hand]
    hooks, server = FILES["claude-code"]
    path = write(hooks, settings)
    write(server, servers)
    install("claude-code")
    ours, theirs = load(hooks)["hooks"]["PostToolUse"]
    assert (ROOT.as_posix() in str(ours), theirs) == (True, {"hooks": [LINT]})
    assert not re.search("FOLDER|PreToolUse", path.read_text())
    uninstall("claude-code")
    assert (load(hooks), load(server)) == ({"hooks": {"PostToolUse": [theirs]}}, {})


@pytest.mark.parametrize(
    ("which", "text", "cause"),
    [
        (0, '{"a": 1,}', "line 1 column"),
        (0, '{\n// a note\n"a": 1}', "line 2 column"),
        (0, '{"a": 1, "a": 2}', "given twice"),
        (0, '{"hooks": []}', "not laid out"),
        (0, "[]", "not laid out"),
        (0, '{"hooks": {"Stop": {}}}', "Stop is not a list"),
        (1, "model = ", "Invalid value"),
        (1, '[mcp_servers]\nneed-coffee = {command = "x"}', "twice"),
    ],
)
def test_a_file_that_cannot_be_parsed_is_refused_and_nothing_is_touched(which, text, cause):
    path = write(FILES["codex"][which], text)
    with pytest.raises(need_coffee.CoffeeError, match=f"{re.escape(str(path))}: .*{cause}"):
        install("codex")
    assert everything() == {path: text.encode()}


@pytest.mark.skipif(os.name == "nt", reason="needs links and file modes")
def test_a_link_and_its_permissions_are_kept_and_a_moved_home_is_followed(monkeypatch):
    real = write("dotfiles/claude.json", "\N{BYTE ORDER MARK}{}")
    real.chmod(0o640)
    Path("settings.json").symlink_to(real)
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", os.getcwd())
    install("claude-code")
    assert ("PostToolBatch" in real.read_text(), real.stat().st_mode & 0o777) == (True, 0o640)
    assert Path("settings.json").is_symlink()
    assert Path(".claude.json").stat().st_mode & 0o777 == 0o600


def test_a_write_that_fails_leaves_the_settings_whole(monkeypatch):
    path = write(FILES["gemini"][0], THEIRS)
    before, synced = path.read_bytes(), iter([None])

    def fill_up(_):  # The backup fits, and the settings do not.
        if next(synced, "full"):
            raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(OSError, match="No space"):
        install("gemini")
    assert list(everything().values()) == [before, before]


def test_doctor_says_what_is_installed_what_runs_and_what_was_seen(tmp_path):
    copy = shutil.copy(SCRIPT, tmp_path / "gone.py")
    install("gemini", enforce=True)
    cli("install", "codex", command=[sys.executable, copy])
    report(agent_id="gemini", tool_name="glob")
    assert re.fullmatch(
        r"claude-code: not installed\s+"
        r"codex: installed in \S+; it runs\s+server: installed\s+"
        r"last call seen: none yet.*trust.*\s+"
        r"gemini: installed in \S+ --enforce; it runs\s+server: installed\s+last call seen: 20.*\s+"
        r"cursor: not installed\s+",
        cli("doctor")[0],
    )
    assert sql("SELECT count(*) FROM events") == [(1,)]
    os.remove(copy)
    write(FILES["cursor"][0], "{")
    stranger = {"hooks": [{"command": "echo > ran; need-coffee hook --client claude-code"}]}
    write(tmp_path / FILES["claude-code"][0], {"hooks": {"Stop": [stranger]}})
    found, _ = cli("doctor", status=1)
    assert re.search(r"(?s)not tried.*codex: .*not run: .*'gone'.*cursor: .*Cannot parse", found)
    assert not Path("ran").exists()


def test_doctor_notices_a_doubled_entry():
    install("cursor")
    settings = load(FILES["cursor"][0])
    settings["hooks"]["postToolUse"] *= 2
    write(FILES["cursor"][0], settings)
    assert "it runs, but some events are missing or doubled" in cli("doctor")[0]


@each_client
def test_on_windows_powershell_gets_its_call_operator(client, monkeypatch):
    with monkeypatch.context() as windows:
        windows.setattr(os, "name", "nt")
        windows.setattr(sys, "executable", r"C:\Program Files\python.exe")
        command = need_coffee.hook_command(client, [])
    operator = "& " if client in ("codex", "gemini") else ""
    assert command.startswith(f'{operator}"C:/Program Files/python.exe" -IS')


@pytest.mark.parametrize(("client", "name"), COPIES.items())
def test_config_prints_settings_that_work(client, name, tmp_path):
    folder = tmp_path / "Jo's tools"
    folder.mkdir()
    script = shutil.copy(SCRIPT, folder / name)
    printed, _ = cli("config", client, "--enforce", command=[sys.executable, script])
    settings = {}
    for file, text in re.findall(r"# Merge into (\S+)\s+([^#]+)", printed):
        settings |= (tomllib if file.endswith(".toml") else json).loads(text)
    server = (settings.get("mcpServers") or settings["mcp_servers"])["need-coffee"]
    required = {"required": True} if client == "codex" else {}
    assert server == {"command": sys.executable, "args": [str(script), "serve"]} | required
    roles = {role: moment for moment, role in need_coffee.CLIENTS[client]["moments"].items()}
    before, person = roles["before"], roles["prompt"]
    assert settings["hooks"][before] == settings["hooks"][person]
    (entry,) = settings["hooks"][person]
    command = (entry if client == "cursor" else entry["hooks"][0])["command"]
    payload = {"session_id": "s", "conversation_id": "s", "hook_event_name": person}
    subprocess.run(
        command, shell=True, input=json.dumps(payload), text=True, cwd=os.sep, check=True
    )
    assert sql("SELECT agent_id, event_type FROM events") == [(client, "user_message")]
