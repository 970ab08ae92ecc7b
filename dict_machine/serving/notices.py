"""Telling a person that a request or a doubt waits: a line in the log, and `serve --on-wait`."""

import json
import math
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from dict_machine.machine import Machine, Reply
from dict_machine.pending import Item, items_in
from dict_machine.session import earliest_live_request, session_of
from ledger import Entry, Ledger, LedgerError, create_private, digest, lock_or_raise, warn

NOTICE_SECONDS = 10  # After this, the command is stopped.
NOTICES_AT_ONCE = 4
LOOK_EVERY_SECONDS = 1
LONGEST_RETRY_SECONDS = 3600  # A failed notice is tried again after 2 seconds, then 4, and so on.


def watchdog_command(pid: int) -> list[str]:
    """A command that kills a process and its children once its own input ends."""
    if sys.platform == "win32":
        return ["cmd", "/c", f"set /p _= & taskkill /f /t /pid {pid}"]
    return ["/bin/sh", "-c", f"read _; kill -KILL -{pid}"]


def has_running_children(pid: int) -> bool:
    with suppress(OSError):
        if sys.platform != "win32":
            os.killpg(pid, 0)
            return True
    return False


def run_notice(command: Sequence[str], notice: str, env: dict[str, str]) -> str | None:
    """Run the command, and say what went wrong, if anything did."""
    from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

    # In a session of its own, a process can be killed with its children, and Ctrl-C misses it.
    start = partial(Popen, stdin=PIPE, stdout=DEVNULL, text=True, start_new_session=True)
    deadline = time.monotonic() + NOTICE_SECONDS
    # The watchdog's input ends with this block or, if this process is killed, with the process.
    with start(command, env=env) as child, start(watchdog_command(child.pid), stderr=DEVNULL):
        try:
            child.communicate(notice, NOTICE_SECONDS)
        except TimeoutExpired:
            return f"was stopped after {NOTICE_SECONDS} seconds"
        while has_running_children(child.pid) and time.monotonic() < deadline:
            time.sleep(0.05)  # It may have left the sending to one of them.
    return f"failed with exit code {child.returncode}" if child.returncode else None


class Notices:
    """Each item has a file, which is locked while the command runs, and empty until it succeeds.

    So of several servers only one tells of an item, and a later one tries again if that one failed.
    """

    def __init__(self, machine: Machine, ledger: Ledger, command: Sequence[str]) -> None:
        self.machine, self.ledger, self.command = machine, ledger, command
        self.folder = ledger.path.with_name("told") / digest(command, 8)
        self.due_at: dict[str, float] = {}  # By an entry's hash. One that is not here is due.
        self.failures: Counter[str] = Counter()
        self.claiming = threading.Lock()
        self.pool = ThreadPoolExecutor(NOTICES_AT_ONCE)
        if command:
            threading.Thread(target=self.keep_checking, daemon=True).start()

    def close(self) -> None:
        """Let the running commands end. The next server tells of the other items."""
        self.pool.shutdown(cancel_futures=True)

    def after(self, reply: Reply) -> None:
        """Tell of what a call has left waiting, before a later call can withdraw it."""
        if reply.get("error") in ("awaiting_approval", "in_doubt") and reply.get("session"):
            with suppress(LedgerError), closing(self.ledger.another()) as ledger:
                self.check_session(ledger, str(reply["session"]))

    def keep_checking(self) -> None:
        """A process that dies in an effect leaves a doubt, but no entry and no reply."""
        while True:
            # Calls report trouble with the store, so here it is enough to look again later.
            with suppress(LedgerError, OSError), closing(self.ledger.another()) as ledger:
                self.check_store(ledger)
            time.sleep(LOOK_EVERY_SECONDS)

    def check_store(self, ledger: Ledger) -> None:
        files = set(self.folder.glob("*"))  # First, so that a new item's file is not among them.
        entries = list(ledger.pending(earliest_live_request(self.machine)))
        now = time.monotonic()
        for entry in entries:
            if self.due_at.get(entry["hash"], now) <= now:
                is_running = self.check_session(ledger, entry["session"])
                if not is_running:  # If it needs nobody now, it never will.
                    self.claim(entry, now)
        for file in files - set(map(self.told_file, entries)):
            file.unlink(missing_ok=True)

    def check_session(self, ledger: Ledger, session_id: str) -> bool:
        """Tell of what is due in one session. True if an action still runs there."""
        history = ledger.history(session_id)
        if not history:
            return False
        session = session_of(self.machine, history)
        for item in items_in(ledger, session):
            if item.status in ("waiting", "in_doubt") and self.claim(item.entry, time.monotonic()):
                self.announce(item)
        return bool(session.running)

    def claim(self, entry: Entry, now: float) -> bool:
        """Whether the entry is due. It is not due again unless its command fails."""
        with self.claiming:
            is_due = self.due_at.get(entry["hash"], now) <= now
            if is_due:
                self.due_at[entry["hash"]] = math.inf
        return is_due

    def announce(self, item: Item) -> None:
        entry = item.entry
        if not self.failures[entry["hash"]]:
            what = "waits for approval" if item.status == "waiting" else "is in doubt"
            warn(f"'{entry['action']}' (seq {entry['seq']}) {what}, in {entry['session']}.")
        if self.command:
            with suppress(RuntimeError):  # The server is stopping. The next one will tell of it.
                self.pool.submit(self.tell, entry, json.dumps(item.as_json()) + "\n")

    def told_file(self, entry: Entry) -> Path:
        return self.folder / f"{entry['seq']}-{digest(entry['hash'], 8)}"

    def tell(self, entry: Entry, notice: str) -> None:
        try:
            trouble = self.tell_unless_told(self.told_file(entry), notice)
        except OSError as error:
            trouble = f"could not be run: {error.strerror}"
        if trouble is None:
            return
        self.failures[entry["hash"]] += 1
        delay = min(2 ** self.failures[entry["hash"]], LONGEST_RETRY_SECONDS)
        self.due_at[entry["hash"]] = time.monotonic() + delay
        # The command's arguments are never logged, because a webhook's address is a secret.
        warn(f"The --on-wait command, for seq {entry['seq']}, {trouble}. Next try in {delay} s.")

    def tell_unless_told(self, path: Path, notice: str) -> str | None:
        secrets = "LEDGER_KEY", "THEODOSIA_LEDGER_KEY", self.machine.setting("TOKEN")
        env = {name: value for name, value in os.environ.items() if name not in secrets}
        create_private(path)
        with path.open("r+b", buffering=0) as file:
            try:
                lock_or_raise(file.fileno())
            except (BlockingIOError, PermissionError):
                return "is being run by another server"
            if file.read():
                return None
            trouble = run_notice(self.command, notice, env)
            if trouble is None:
                file.write(b"told\n")
            return trouble
