"""Telling a person that a request or a doubt waits: a line in the log, and `serve --on-wait`."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from dict_machine.machine import Machine, Reply
from dict_machine.pending import Item, items_in
from dict_machine.session import earliest_live_request, session_of
from ledger import Entry, Ledger, LedgerError, create_private, digest, warn

NOTICE_SECONDS = 10  # After this, the command is stopped.
NOTICES_AT_ONCE = 4
LOOK_EVERY_SECONDS = 1


class Notices:
    """Each item is told once, even among several servers: the first to make its file tells it."""

    def __init__(self, machine: Machine, ledger: Ledger, command: Sequence[str]) -> None:
        from concurrent.futures import ThreadPoolExecutor

        self.machine, self.ledger, self.command = machine, ledger, command
        self.folder = ledger.path.with_name("told") / digest(command, 8)
        self.seen: set[str] = set()  # The hashes of the entries that need no more looking at.
        self.seeing = threading.Lock()
        self.pool = ThreadPoolExecutor(NOTICES_AT_ONCE)
        if command:
            threading.Thread(target=self.keep_looking, daemon=True).start()

    def after(self, reply: Reply) -> None:
        """Tell of what a call has left waiting, before a later call can withdraw it."""
        if reply.get("error") in ("awaiting_approval", "in_doubt") and reply.get("session"):
            with suppress(LedgerError), closing(self.own_connection()) as ledger:
                self.look_at(ledger, str(reply["session"]))

    def own_connection(self) -> Ledger:
        return self.ledger.another()

    def keep_looking(self) -> None:
        """A process that dies in an effect leaves a doubt, but no entry and no reply."""
        ledger = self.own_connection()
        while True:
            with suppress(LedgerError, OSError):  # Calls report such trouble. Look again later.
                self.look_at_all(ledger)
            time.sleep(LOOK_EVERY_SECONDS)

    def look_at_all(self, ledger: Ledger) -> None:
        told = set(
            self.folder.glob("*")
        )  # First, so that the file of a new item is not among them.
        entries = list(ledger.pending(earliest_live_request(self.machine)))
        for entry in entries:
            if entry["hash"] not in self.seen:
                is_running = self.look_at(ledger, entry["session"])
                if not is_running:
                    self.seen.add(entry["hash"])
        for file in told - set(map(self.file_for, entries)):
            file.unlink(missing_ok=True)

    def look_at(self, ledger: Ledger, handle: str) -> bool:
        """Tell of what is new in one session. True if an action still runs there."""
        history = ledger.history(handle)
        if not history:
            return False
        session = session_of(self.machine, history)
        for item in items_in(ledger, session):
            if item.status in ("waiting", "in_doubt") and self.is_new(item.entry):
                what = "waits for approval" if item.status == "waiting" else "is in doubt"
                warn(f"'{item.entry['action']}' (seq {item.entry['seq']}) {what}, in {handle}.")
                self.start_command(item)
        return bool(session.running)

    def is_new(self, entry: Entry) -> bool:
        with self.seeing:
            is_new = entry["hash"] not in self.seen
            self.seen.add(entry["hash"])
        return is_new

    def file_for(self, entry: Entry) -> Path:
        return self.folder / f"{entry['seq']}-{digest(entry['hash'], 8)}"

    def start_command(self, item: Item) -> None:
        if self.command:
            with suppress(RuntimeError):  # The server is stopping. The next one will tell of it.
                self.pool.submit(self.tell, item.entry, json.dumps(item.as_json()) + "\n")

    def tell(self, entry: Entry, notice: str) -> None:
        # The command's arguments are never logged, because a webhook's address is a secret.
        try:
            if not create_private(self.file_for(entry)):
                return
            trouble = self.run_command(notice)
        except OSError as error:
            trouble = f"could not be run: {error.strerror}"
        if trouble:
            warn(f"The --on-wait command, for seq {entry['seq']}, {trouble}.")

    def run_command(self, notice: str) -> str | None:
        import subprocess

        ours = "LEDGER_KEY", "THEODOSIA_LEDGER_KEY", self.machine.setting("TOKEN")
        with subprocess.Popen(
            self.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if name not in ours},
            start_new_session=True,  # So that its children can be stopped with it.
        ) as child:
            try:
                child.communicate(notice.encode(), NOTICE_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()
                if sys.platform != "win32":
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(child.pid, signal.SIGKILL)
                return f"was stopped after {NOTICE_SECONDS} seconds"
        return f"failed with exit code {child.returncode}" if child.returncode else None
