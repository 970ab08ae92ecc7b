"""A program in a terminal that a test can read and type into, on a tmux server of its own."""

import re
import subprocess
import time


class Terminal:
    def __init__(self, words, folder, env, size):
        self.folder, self.env = folder, env
        columns, rows = map(str, size)
        keep_last_screen = ["set-option", "-g", "remain-on-exit", "on", ";"]
        self.tmux(*keep_last_screen, "new-session", "-d", "-x", columns, "-y", rows, *words)

    def tmux(self, *words):
        # The socket's path is relative because a full one can pass the limit on its length.
        words = ["tmux", "-u", "-f", "/dev/null", "-S", "../tmux.socket", *words]
        return subprocess.check_output(words, cwd=self.folder, env=self.env, encoding="utf-8")

    def screen(self):
        """The text on the screen, after any that has scrolled off it."""
        return self.tmux("capture-pane", "-p", "-S", "-").rstrip()

    def wait_for(self, text, timeout=90):
        """Wait until the text is shown, wherever its lines break, and return the screen."""
        pattern = r"\s+".join(map(re.escape, text.split()))
        deadline = time.monotonic() + timeout
        while not re.search(pattern, screen := self.screen()):
            assert time.monotonic() < deadline, f"{text!r} was never shown:\n{screen}"
            time.sleep(0.1)
        return screen

    def press(self, *keys):
        """Press keys by their tmux names, such as Enter, Escape, Down, Space or C-c."""
        for key in keys:
            time.sleep(0.5)  # The clients ignore a key on a new dialog, or take it for a paste.
            self.tmux("send-keys", key)

    def enter(self, line):
        self.tmux("send-keys", "-l", line)
        self.wait_for(line)
        self.press("Enter")

    def close(self):
        self.tmux("kill-server")
        time.sleep(1)  # That returns before tmux has gone, and the next terminal needs its socket.
