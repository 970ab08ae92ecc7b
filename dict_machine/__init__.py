"""A dict of allowed steps and some plain functions become a workflow that is enforced.

    from dict_machine import START, Machine, run

    GRAPH = {START: ["write"], "write": ["write", "publish"], "publish": []}
    run(Machine("blog-agent", GRAPH, [write, publish], final={"publish"}))

The dict is the diagram. An action's signature is its schema, and its docstring is what the model
reads. To follow one step, read gate.py and then rules.py.

Part of coffee-agents. SPDX-License-Identifier: Apache-2.0
"""

from dict_machine.actions import Output, ServiceError
from dict_machine.commands.cli import run
from dict_machine.commands.erase import erase_work
from dict_machine.errors import MachineError, Refusal
from dict_machine.gate import Gate, Machine
from dict_machine.json_inputs import takes
from dict_machine.machine import Graph, Reply, State
from dict_machine.schemas import Input
from dict_machine.serving.describe import harmless, read_only
from dict_machine.wrap.upstream import Upstream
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
    summarize,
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
