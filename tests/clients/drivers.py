"""The three clients: how each is set up and started, and what it calls its tools."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

from .apis import Anthropic, Google, OpenAI
from .model import Call, Model
from .terminal import Terminal

INSTALL = Path(os.environ.get("COFFEE_TEST_CLIENTS", Path(__file__).parent)).absolute()
DUMMY_KEY = "not-a-real-key"


def merged(old, new):
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merged(old.get(key), value) for key, value in new.items()}
    return new


def merge_into(file, settings):
    """Merge a dict into a JSON file, or add a text to the end of any other."""
    file.parent.mkdir(parents=True, exist_ok=True)
    old = file.read_text() if file.exists() else ""
    if isinstance(settings, str):
        file.write_text(old + settings + "\n")
    else:
        file.write_text(json.dumps(merged(json.loads(old or "{}"), settings), indent=2) + "\n")


class Client:
    """A client with a new home, an empty project, and a model that only it talks to."""

    interactive = ()

    def __init__(self, folder):
        self.program = INSTALL / "node_modules/.bin" / self.command
        assert self.program.exists(), f"First run: npm install --prefix {INSTALL}"
        self.home, self.project, scratch = (folder / name for name in ("home", "project", "tmp"))
        for each in self.home, self.project, scratch:
            each.mkdir(parents=True)
        # Single programs are linked, since their folders may hold the developer's own clients.
        programs = folder / "bin"
        programs.mkdir()
        for program in self.program, shutil.which("node"), shutil.which("tmux"):
            (programs / Path(program).name).symlink_to(program)
        self.model = Model(self.api)
        self.env = {
            "HOME": str(self.home),
            "TMPDIR": str(scratch),
            "PATH": os.pathsep.join([str(programs), os.defpath]),
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
        }
        for name in "http_proxy", "https_proxy", "all_proxy":
            self.env[name] = self.env[name.upper()] = self.model.url
        self.env["no_proxy"] = self.env["NO_PROXY"] = "127.0.0.1"
        self.call("git", "init", "--quiet")
        self.set_up()

    def call(self, *words, timeout=180):
        """Run a program that must succeed, in the client's project and environment."""
        done = subprocess.run(
            words,
            cwd=self.project,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=timeout,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def python(self, *arguments):
        """Run one of the project's commands as this client's user, and return what it printed."""
        return self.call(sys.executable, *arguments).stdout

    def add_servers(self, printed):
        """Add MCP servers to the user's settings, from the text that `config` prints."""
        is_json = self.servers_file.endswith(".json")
        merge_into(self.home / self.servers_file, json.loads(printed) if is_json else printed)

    def add_hooks(self, hooks):
        """Put hooks in the user's settings, from a dict of entries by event, and trust them."""
        merge_into(self.home / self.hooks_file, {"hooks": hooks})
        self.trust_hooks()

    def trust_hooks(self):
        """Do what a person must before new hooks run. Only Codex asks for anything."""

    def run(self, prompt, replies, flags=None):
        """Play a script headless. The script comes back, with the client's `output` added.

        `flags` replace `unattended`, the flags under which tools run without a question.
        """
        script = self.model.script(prompt, replies)
        flags = self.unattended if flags is None else flags
        done = self.call(self.program, *self.headless, prompt, *flags)
        script.output = done.stdout + done.stderr
        return script

    @contextmanager
    def terminal(self, flags=None, size=(160, 50), ready=None):
        """The terminal interface, once it can take a prompt or shows the text `ready`."""
        flags = self.unattended if flags is None else flags
        words = ["env", self.program, *self.interactive, *flags]
        with closing(Terminal(words, self.project, self.env, size)) as terminal:
            terminal.wait_for(ready or self.ready)
            yield terminal

    def close(self):
        self.model.close()


class ClaudeCode(Client):
    name, command, api = "claude-code", "claude", Anthropic
    servers_file, hooks_file = ".claude.json", ".claude/settings.json"
    headless = ("--output-format", "stream-json", "--verbose", "--print")
    ready = "for shortcuts"

    @property
    def unattended(self):
        """Tools are allowed by name, since root may not skip permissions altogether."""
        files = self.home / self.servers_file, self.project / ".mcp.json"
        settings = [json.loads(file.read_text()) for file in files if file.exists()]
        servers = [f"mcp__{name}" for each in settings for name in each.get("mcpServers", {})]
        tools = ["Bash", "Read", "Edit", "Write", "Agent", *servers]
        return "--permission-mode", "manual", "--allowedTools", ",".join(tools)

    def set_up(self):
        self.env |= {
            "ANTHROPIC_BASE_URL": self.model.url,
            "ANTHROPIC_API_KEY": DUMMY_KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",
            "DISABLE_AUTOUPDATER": "1",
            "DISABLE_TELEMETRY": "1",
        }
        first_run = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": [DUMMY_KEY]},
            "projects": {str(self.project): {"hasTrustDialogAccepted": True}},
        }
        merge_into(self.home / ".claude.json", first_run)

    def shell(self, command):
        return Call("Bash", {"command": command})

    def background(self, command):
        return Call("Bash", {"command": command, "run_in_background": True})

    def read(self, file):
        return Call("Read", {"file_path": str(self.project / file)})

    def edit(self, file, old, new):
        path = str(self.project / file)
        return Call("Edit", {"file_path": path, "old_string": old, "new_string": new})

    def mcp(self, server, tool, /, **arguments):
        return Call(f"mcp__{server}__{tool}", arguments)

    def delegate(self, brief):
        task = {"description": "A task", "prompt": brief, "run_in_background": False}
        return [Call("Agent", task)]

    def report(self, text):
        return text


class Gemini(Client):
    name, command, api = "gemini", "gemini", Google
    servers_file = hooks_file = ".gemini/settings.json"
    headless = ("--prompt",)
    unattended = ("--approval-mode", "yolo")
    ready = "Type your message"

    def set_up(self):
        self.env |= {"GOOGLE_GEMINI_BASE_URL": self.model.url, "GEMINI_API_KEY": DUMMY_KEY}
        settings = {
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "model": {"name": "gemini-2.5-pro"},  # Or it first asks a model which model to use.
        }
        merge_into(self.home / ".gemini/settings.json", settings)
        merge_into(self.home / ".gemini/trustedFolders.json", {str(self.project): "TRUST_FOLDER"})

    def shell(self, command):
        return Call("run_shell_command", {"command": command})

    def background(self, command):
        return Call("run_shell_command", {"command": command, "is_background": True})

    def read(self, file):
        return Call("read_file", {"file_path": str(self.project / file)})

    def edit(self, file, old, new):
        change = {"old_string": old, "new_string": new, "instruction": "Change it."}
        return Call("replace", {"file_path": str(self.project / file), **change})

    def mcp(self, server, tool, /, **arguments):
        return Call(f"mcp_{server}_{tool}", arguments)

    def delegate(self, brief):
        return [Call("invoke_agent", {"agent_name": "generalist", "prompt": brief})]

    def report(self, text):
        return Call("complete_task", {"result": {"response": text}})


class Codex(Client):
    name, command, api = "codex", "codex", OpenAI
    servers_file, hooks_file = ".codex/config.toml", ".codex/hooks.json"
    headless = ("exec",)
    interactive = ("--no-daemon",)  # The daemon would outlive the test, and look for updates.
    unattended = ("--sandbox", "danger-full-access")
    ready = "GPT-5.5 default"  # The prompt is drawn earlier, before any start-up question.

    def set_up(self):
        self.env["SCRIPTED_API_KEY"] = DUMMY_KEY
        # Later models call tools only from code that they write. The notice would offer one.
        settings = f"""\
model = "gpt-5.5"
model_provider = "scripted"
check_for_update_on_startup = false

[notice.model_migrations]
"gpt-5.5" = "gpt-6-sol"

[tui]
animations = false

[analytics]
enabled = false

[feedback]
enabled = false

[model_providers.scripted]
name = "Scripted"
base_url = "{self.model.url}/v1"
env_key = "SCRIPTED_API_KEY"

[projects.{json.dumps(str(self.project))}]
trust_level = "trusted"
"""
        merge_into(self.home / ".codex/config.toml", settings)

    def trust_hooks(self):
        with self.terminal(ready="2. Trust all and continue") as terminal:
            terminal.press("Down", "Enter")
            terminal.wait_for(self.ready)

    def shell(self, command):
        return Call("exec_command", {"cmd": command})

    def background(self, command):
        return Call("exec_command", {"cmd": command, "yield_time_ms": 250})

    def read(self, file):
        return self.shell(f"cat {file}")

    def edit(self, file, old, new):
        lines = ["*** Begin Patch", f"*** Update File: {file}", "@@", f"-{old}", f"+{new}"]
        return Call("apply_patch", "\n".join([*lines, "*** End Patch"]))

    def mcp(self, server, tool, /, **arguments):
        return Call(tool, arguments, namespace="mcp__" + server.replace("-", "_"))

    def delegate(self, brief):
        def wait(results):
            agents = {"targets": [json.loads(results[-1])["agent_id"]], "timeout_ms": 120_000}
            return Call("wait_agent", agents, namespace="multi_agent_v1")

        return [Call("spawn_agent", {"message": brief}, namespace="multi_agent_v1"), wait]

    def report(self, text):
        return text
