"""How a command declares its name and its options, and the options that several commands share.

    @VIEWER_COMMANDS.add("logs", flag("--refusals", "only the refusals"), SESSION_OPTION)
    def logs_command(agent, ledger, options):

The first line of a command's docstring is its help. cli.py lists the families.
"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from dict_machine.serving.describe import Agent
from ledger import Ledger, Options

Command = Callable[[Agent, Ledger, Options], int | None]  # It may return an exit code.
SameCommand = TypeVar("SameCommand", bound=Command)
Option = Callable[[Any], object]  # It adds arguments to a command's parser.


class Family(dict[str, tuple[Command, tuple[Option, ...]]]):
    """The commands of one file, by name, each with its options."""

    def add(self, name: str, *options: Option) -> Callable[[SameCommand], SameCommand]:
        def register(command: SameCommand) -> SameCommand:
            self[name] = command, options
            return command

        return register


def option(*names: str, **settings: Any) -> Option:
    """It takes what ArgumentParser.add_argument takes."""
    return lambda parser: parser.add_argument(*names, **settings)


def flag(name: str, about: str) -> Option:
    return option(name, action="store_true", help=about)


def one_of(*options: Option, required: bool = False) -> Option:
    def add_group(parser: argparse.ArgumentParser) -> None:
        group = parser.add_mutually_exclusive_group(required=required)
        for add_option in options:
            add_option(group)

    return add_group


def whole_number(text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise argparse.ArgumentTypeError("expected a whole number")
    return int(text)


SESSION_HELP = "a session, a unique prefix of one, its topic, or last"
SESSION_OPTION = option("session", nargs="?", metavar="ID", help=SESSION_HELP)
JSON_OPTION = flag("--json", "print JSON, for a program to read")
FILE_OPTION = option("--file", type=Path, help="an export to read, in place of the store")
BARE_FILE_OPTION = option("session", nargs="?", metavar="FILE", help="the same as --file")
