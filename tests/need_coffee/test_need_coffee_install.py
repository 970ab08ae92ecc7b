"""install, uninstall, doctor and config, on real settings files."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from need_coffee_support import COMMAND, RELEASES, ROOT, SCRIPT, cli, report, sql, store_file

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
def in_an_empty_project(monkeypatch, tmp_path):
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


def install(client, *flags):
    need_coffee.install(client, list(flags), project="")


def uninstall(client):
    need_coffee.uninstall(client, project="")


def backups():
    return [path.read_bytes() for path in Path.home().glob(".agent_need_coffee/*.bak")]


@each_client
def test_one_copy_goes_in_and_the_same_bytes_come_back(client, capsys):
    hooks, server = FILES[client]
    write(server, THEIR_TOML if client == "codex" else {"mcpServers": {"other": {"command": "x"}}})
    path = write(hooks, THEIRS)
    before = everything()
    install(client)
    assert re.search(rf"(?s)Wrote .*will run: .*hook --client {client}", capsys.readouterr().out)
    once = everything()
    install(client)
    assert everything() == once
    assert "Wrote" not in capsys.readouterr().out
    install(client, "--enforce", "--ignore=a*")
    moments = need_coffee.CLIENTS[client](["--enforce"]).reactions
    assert path.read_text("utf-8").count(f"hook --client {client} --enforce") == len(moments)
    assert path.read_text("utf-8").count("-IS") == len(moments)
    assert (load(hooks)["theme"], load(hooks)["hooks"]["PostToolUse"][0]) == (
        "café",
        {"hooks": [LINT]},
    )
    assert "need-coffee" in load(server)["mcp_servers" if client == "codex" else "mcpServers"]
    assert sorted(backups()) == sorted(before.values())
    uninstall(client)
    assert everything() == before


@each_client
@pytest.mark.slow
def test_a_project_gets_its_own_files_and_is_left_bare(client, tmp_path):
    cli("install", client, "--project", "--stop", "--ignore", "mcp__lab__*", "--keep-text")
    found, _ = cli("doctor")
    assert (
        f"{tmp_path / FILES[client][0]} --stop --ignore=mcp__lab__* --keep-text; it runs" in found
    )
    assert {path.parent for path in everything()} == {store_file().parent}  # `doctor` tried it.
    cli("uninstall", client, "--project")
    assert not everything(tmp_path)


def test_what_changed_since_the_install_survives_the_uninstall():
    hooks, server = FILES["codex"]
    write(server, THEIR_TOML)
    install("codex")
    later = 'required = true\n\n[mcp_servers.need-coffee.env]\nA = "1"\n'
    later += "\n# theirs\n[tui]\nkeys = [\n  1,\n]\n"
    write(server, (Path.home() / server).read_bytes().decode() + later)
    settings = load(hooks)
    settings["hooks"]["Stop"][0]["hooks"].append(LINT)
    write(hooks, settings)
    install("codex")
    entry = load(server)["mcp_servers"]["need-coffee"]
    assert entry == need_coffee.SERVER_ENTRY | {"env": {"A": "1"}}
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
    assert (load(hooks), list(everything())) == ({"hooks": {"PostToolUse": [theirs]}}, [path])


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
        (1, '[mcp_servers]\nneed-coffee = {command = "x"}', "not a table of its own"),
    ],
)
def test_a_file_that_cannot_be_parsed_is_refused_and_nothing_is_touched(which, text, cause):
    path = write(FILES["codex"][which], text)
    with pytest.raises(
        need_coffee.CoffeeError, match=f"{re.escape(str(path))}: .*{cause}.*config codex"
    ):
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


@pytest.mark.skipif(os.name == "nt", reason="needs links")
@pytest.mark.parametrize("text", ["", "{}"])
@pytest.mark.parametrize("backup", ["kept", "lost"])
def test_uninstall_never_deletes_what_a_link_points_to(text, backup):
    real = write("dotfiles/settings.json", text)
    (Path.home() / ".gemini").mkdir()
    (Path.home() / FILES["gemini"][0]).symlink_to(real)
    install("gemini")
    if backup == "lost":
        shutil.rmtree(Path.home() / ".agent_need_coffee")
    uninstall("gemini")
    assert real.read_text() == (text if backup == "kept" else "{}\n")
    assert (Path.home() / FILES["gemini"][0]).is_symlink()


@pytest.mark.parametrize("failing", range(4))
def test_whichever_write_fails_the_others_are_undone(failing, monkeypatch):
    write(FILES["codex"][0], THEIRS)
    write(FILES["codex"][1], THEIR_TOML)
    before, writes = everything(), itertools.count()

    def fill_up(_):
        if next(writes) == failing:
            raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(need_coffee.CoffeeError, match=r"No space.*No file was changed"):
        install("codex")
    assert everything() == before


def test_read_only_settings_are_named_and_nothing_is_installed():
    path = write(FILES["codex"][1], THEIR_TOML)
    path.chmod(0o444)
    assert re.search(
        r"config.toml: it is read-only.*config codex", cli("install", "codex", status=1)[1]
    )
    assert everything() == {path: THEIR_TOML.encode()}


def test_another_servers_password_is_neither_shown_nor_left_in_the_project(tmp_path):
    theirs = json.dumps({"mcpServers": {"db": {"env": {"PW": "orchid"}}}})
    Path(".mcp.json").write_text(theirs)
    shown = cli("install", "claude-code", "--project")
    holders = [path.name for path, data in everything(tmp_path).items() if b"orchid" in data]
    assert (holders, backups()) == ([".mcp.json"], [theirs.encode()])
    shown += cli("uninstall", "claude-code", "--project")
    assert "orchid" not in str(shown)
    assert (Path(".mcp.json").read_text(), backups()) == (theirs, [])


def test_a_backup_beside_the_settings_is_moved_away_and_still_restores_them():
    path = write(FILES["cursor"][0], THEIRS)
    before = everything()
    install("cursor")
    (backup,) = Path.home().glob(".agent_need_coffee/*")
    backup.rename(f"{path}.need-coffee.bak")
    install("cursor")
    assert (list(path.parent.glob("*.bak")), backups()) == ([], [before[path]])
    uninstall("cursor")
    assert everything() == before


@pytest.mark.parametrize("command", ["install", "config"])
def test_a_copy_in_a_cache_is_refused_and_one_in_an_environment_is_not(command):
    tag = write("store/CACHEDIR.TAG", "")
    copy = [sys.executable, shutil.copy(SCRIPT, write("store/a1/note", "").parent)]
    assert "uv tool install" in cli(command, "codex", command=copy, status=1)[1]
    assert not (Path.home() / ".codex").exists()
    tag.with_name("pyvenv.cfg").touch()
    cli(command, "codex", command=copy)


@pytest.mark.slow
def test_a_python_without_the_sdk_gets_the_hooks_alone(tmp_path):
    venv.create(tmp_path / "bare")
    bare = [
        shutil.which("python", path=tmp_path / "bare" / Path(sys.executable).parent.name),
        SCRIPT,
    ]
    assert "server is left out" in cli("install", "codex", command=bare)[0]
    assert re.search(r"codex: .*it runs\s+server: none", cli("doctor")[0])
    entry = f"command = '{bare[0]}'\nargs = ['{SCRIPT}', 'serve']\nrequired = true"
    write(FILES["codex"][1], f"[mcp_servers.need-coffee]\n{entry}")
    assert re.search("`required`.*does not start.*needs the package", cli("doctor", status=1)[0])


@pytest.mark.skipif(os.name == "nt", reason="the command is for a POSIX shell")
@pytest.mark.parametrize(("client", "name"), COPIES.items())
@pytest.mark.parametrize("gone", ["the file", "Python"])
def test_once_it_has_gone_the_hook_blocks_nothing(client, name, gone, tmp_path, monkeypatch):
    monkeypatch.setattr(need_coffee, "__file__", str(tmp_path / name))
    if gone == "Python":
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    command = need_coffee.hook_command(need_coffee.CLIENTS[client]())
    status = subprocess.run(command, shell=True, input=b"{}", capture_output=True).returncode
    assert status == (127 if gone == "Python" and client != "gemini" else 1)


@pytest.mark.parametrize(
    ("client", "file", "text"),
    [
        ("claude-code", "~/.claude/settings.json", '{"disableAllHooks": true}'),
        ("claude-code", ".claude/settings.local.json", '{"disableAllHooks": true}'),
        ("gemini", ".gemini/settings.json", '{"hooksConfig": {"enabled": false}} // for now'),
        ("gemini", "~/.gemini/settings.json", '{"hooksConfig": {"disabled": ["a hook --client"]}}'),
        ("codex", "~/.codex/config.toml", "[features]\nhooks = false"),
    ],
)
@pytest.mark.slow
def test_hooks_that_are_switched_off_are_not_said_to_run(client, file, text):
    path = write(Path(file).expanduser().absolute(), text)
    assert "switched off" in cli("install", client)[0]
    found, _ = cli("doctor", status=1)
    assert re.search(f"switched off: change .* in .*{path.name}", found)
    assert "it runs" not in found


def test_a_folder_can_switch_hooks_on_again():
    write(FILES["claude-code"][0], {"disableAllHooks": True})
    write(Path(FILES["claude-code"][0]).absolute(), {"disableAllHooks": False})
    assert "switched off" not in cli("install", "claude-code")[0]


@pytest.mark.slow
def test_doctor_says_what_is_installed_what_runs_and_what_was_seen(tmp_path):
    copy = shutil.copy(SCRIPT, tmp_path / "gone.py")
    install("gemini", "--enforce")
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
    assert re.search(r"(?s)not tried.*codex: .*not run: .*'gone'.*cursor: .*Cannot use", found)
    assert not Path("ran").exists()


@pytest.mark.skipif(os.name == "nt", reason="needs a limit on a file's size")
def test_doctor_tries_the_real_store_and_leaves_it_as_it_was():
    cli("install", "codex", "--project")
    report(message="kept")
    before = store_file().read_bytes()
    assert "it runs" in cli("doctor")[0]
    full = ["sh", "-c", f'ulimit -f {len(before) // 512}; exec "$@"', "sh", *COMMAND]
    assert f"Cannot use the store {store_file()}" in cli("doctor", command=full, status=1)[0]
    assert store_file().read_bytes() == before


def test_config_is_utf8_in_any_code_page(tmp_path):
    script = shutil.copy(SCRIPT, tmp_path / "café.py")
    printed, _ = cli("config", "codex", command=[sys.executable, script], PYTHONIOENCODING="cp1252")
    entry = tomllib.loads(printed.partition("config.toml")[2])["mcp_servers"]["need-coffee"]
    assert entry["args"][0] == str(script)


@pytest.mark.slow
def test_doctor_notices_a_doubled_entry():
    install("cursor")
    settings = load(FILES["cursor"][0])
    settings["hooks"]["postToolUse"] *= 2
    write(FILES["cursor"][0], settings)
    assert "it runs, but some events are missing or doubled" in cli("doctor")[0]


@each_client
def test_on_windows_a_quoted_program_gets_powershells_call_operator(client, monkeypatch):
    row, commands = need_coffee.CLIENTS[client](["--ignore=a*"]), []
    for python in r"C:\Python\python.exe", r"C:\Program Files\python.exe":
        with monkeypatch.context() as windows:
            windows.setattr(os, "name", "nt")
            windows.setattr(sys, "executable", python)
            commands.append(need_coffee.hook_command(row))
    plain, quoted = commands
    assert re.fullmatch(r'C:/Python/python.exe -IS .* "--ignore=a\*"', plain)
    assert quoted.startswith("& " * (client != "cursor") + '"C:/Program Files/python.exe" -IS')
    pinned = ["powershell" in str(row.entry(row.prompt, command)) for command in commands]
    assert pinned == [False, client == "claude-code"]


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
    assert server == {"command": sys.executable, "args": [str(script), "serve"]}
    before, person = need_coffee.CLIENTS[client].before, need_coffee.CLIENTS[client].prompt
    assert settings["hooks"][before] == settings["hooks"][person]
    (entry,) = settings["hooks"][person]
    command = (entry if client == "cursor" else entry["hooks"][0])["command"]
    payload = {"session_id": "s", "conversation_id": "s", "hook_event_name": person}
    subprocess.run(
        command, shell=True, input=json.dumps(payload), text=True, cwd=os.sep, check=True
    )
    assert sql("SELECT agent_id, event_type FROM events") == [(client, "user_message")]
