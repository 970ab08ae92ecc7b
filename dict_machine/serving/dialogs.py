"""Asking a person for an approval in the client that the model is using."""

import unicodedata
from collections.abc import Mapping
from typing import Any

from dict_machine.text import exact_pairs, inputs_as_sent, question_lines, request_notes
from dict_machine.values import State
from ledger import Entry

# These clients show a question in a small window of so many lines, and cut off the rest.
DIALOG_LINES = {"claude-code": 4, "codex-mcp-client": 13}
DIALOG_COLUMNS = 74
# These clients may decline by themselves, so that a decline is not a person's rejection.
AUTO_DECLINERS = {"codex-mcp-client"}
# Codex can accept a form with no field by itself, and with no default a stray Enter approves.
APPROVAL_FORM = {
    "type": "object",
    "properties": {
        "approve": {
            "type": "boolean",
            "title": "Approve",
            "description": "Set this to approve. Left as it is, it rejects.",
            "default": False,
        }
    },
    "required": ["approve"],
}


def folded(line: str) -> list[str]:
    """The line in pieces that fit a dialog. A "| " keeps a piece from posing as a new line."""
    pieces, width = [""], 0
    for char in line:
        columns = 2 if unicodedata.east_asian_width(char) in "WF" else 1
        if width + columns > DIALOG_COLUMNS:
            pieces, width = [*pieces, "| "], 2
        pieces[-1], width = pieces[-1] + char, width + columns
    return pieces


def dialog_text(client: str, request: Entry, state: State) -> str | None:
    """What to ask in this client; or None if it could not show all of it, and so must not ask."""
    if (room := DIALOG_LINES.get(client)) is None:
        return "\n".join([f"Approve request {request['seq']}?", *question_lines(request, state)])
    call = f"Approve {request['action']}({', '.join(exact_pairs(inputs_as_sent(request)))})?"
    lines = [call, f"State: {', '.join(exact_pairs(state))}"] if state else [call]
    lines += request_notes(request)
    pieces = [piece for line in lines for piece in folded(line[: (room + 1) * DIALOG_COLUMNS])]
    return "\n".join(pieces) if len(pieces) <= room else None


def classify_answer(client: str, action: str, form: Mapping[str, Any] | None) -> bool | None:
    """True for an approval, False for a rejection, and None if no person is known to have said."""
    if action == "accept":
        approves = (form or {}).get("approve")
        return approves if isinstance(approves, bool) else None
    if action == "decline" and client not in AUTO_DECLINERS:
        return False
    return None
