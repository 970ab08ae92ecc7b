"""A dict of allowed steps and some plain functions become a workflow that is enforced.

    from dict_machine import START, Machine, run

    GRAPH = {START: ["write"], "write": ["write", "publish"], "publish": []}
    run(Machine("blog-agent", GRAPH, [write, publish], final={"publish"}))

The dict is the diagram. An action's signature is its schema, and its docstring is what the model
reads. To follow one step, read Gate.step in gate.py.

Part of coffee-agents. SPDX-License-Identifier: Apache-2.0
"""

if __package__:  # A project's own ledger.py comes before ours on the path. A vendored copy is safe.
    import ledger

    if not hasattr(ledger, "verify_file"):
        raise ImportError(
            f"{ledger.__file__} hides the ledger.py of coffee-agents. Rename it, or put the library"
            " in your project with `coffee-agent vendor --library -o dict_machine.py`."
        )

from dict_machine.actions import Output, ServiceError
from dict_machine.commands.cli import run
from dict_machine.commands.erase import erase_work
from dict_machine.errors import MachineError, Refusal
from dict_machine.gate import Gate
from dict_machine.machine import Graph, Machine, Reply
from dict_machine.schemas import Input, takes
from dict_machine.serving.describe import harmless, read_only
from dict_machine.session import summarize
from dict_machine.values import State
from dict_machine.wrap.upstream import Upstream
from dict_machine.wrap.wrapper import Wrapper
from ledger import (
    START,
    CommandError,
    Entry,
    Ledger,
    LedgerError,
    Options,
    add_command,
    damaged,
    say,
    trusted,
    utc_now,
    with_progress,
)

__all__ = [
    "START",
    "CommandError",
    "Entry",
    "Gate",
    "Graph",
    "Input",
    "Ledger",
    "LedgerError",
    "Machine",
    "MachineError",
    "Options",
    "Output",
    "Refusal",
    "Reply",
    "ServiceError",
    "State",
    "Upstream",
    "Wrapper",
    "add_command",
    "damaged",
    "erase_work",
    "harmless",
    "read_only",
    "run",
    "say",
    "summarize",
    "takes",
    "trusted",
    "utc_now",
    "with_progress",
]
