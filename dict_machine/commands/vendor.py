"""vendor: copy an agent, or the library, into one file that needs no coffee-agents installed."""

import argparse
from pathlib import Path

from dict_machine.serving.describe import VERSION, Agent
from ledger import CommandError, Ledger, Options


def vendor_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Write this agent with the library, or the library alone, as one file."""
    if __package__ == "dict_machine.commands":  # A copy leaves out this block and what it imports.
        from dict_machine.commands.vendor_copy import write_copy

        return write_copy(agent, options)
    raise CommandError(
        f"This is a vendored copy of coffee-agents {VERSION}, and cannot write a newer one."
        f" The comment at the top of {__file__} says how to update it."
    )


def add_vendor_options(vendor: argparse.ArgumentParser) -> None:
    vendor.add_argument(
        "--library", action="store_true", help="the library alone, to keep beside your agent"
    )
    vendor.add_argument("-o", "--output", type=Path, metavar="FILE", help="instead of stdout")
    vendor.add_argument(
        "--force", action="store_true", help="replace FILE even if it is not an unedited copy"
    )
