"""vendor: copy an agent, or the library, into one file that needs no coffee-agents installed."""

from pathlib import Path

from dict_machine.commands.options import Family, flag, option
from dict_machine.serving.describe import VERSION, Agent
from ledger import CommandError, Ledger, Options

VENDOR_COMMANDS = Family()


@VENDOR_COMMANDS.add(
    "vendor",
    flag("--library", "the library alone, to keep beside your agent"),
    option("-o", "--output", type=Path, metavar="FILE", help="instead of stdout"),
    flag("--force", "replace FILE even if it is not an unedited copy"),
)
def vendor_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Write this agent with the library, or the library alone, as one file."""
    if __package__ == "dict_machine.commands":  # A copy leaves out this block and what it imports.
        from dict_machine.commands.vendor_copy import write_copy

        return write_copy(agent, options)
    raise CommandError(
        f"This is a vendored copy of coffee-agents {VERSION}, and cannot write a newer one."
        f" The comment at the top of {__file__} says how to update it."
    )
