"""The two ways to say no: a MachineError to a workflow's author, and a Refusal to its caller."""

import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import islice
from traceback import format_exception, walk_tb
from typing import Any

from dict_machine.text import shorten
from dict_machine.values import MAX_INTEGER
from ledger import printable, warn


class MachineError(Exception):
    """A mistake in a workflow's definition, found when its Machine is built."""


class Refusal(Exception):
    """Raise this in an action or a guard to say no, in words that the model can act on."""

    def __init__(self, message: str, about: str | None = None) -> None:
        super().__init__(message)
        self.about = about  # The input that is to blame, if one is.
        self.fields: dict[str, Any] = {"error": "validation_failed"}

    @property
    def error(self) -> str:
        return str(self.fields["error"])


class GateRefusal(Refusal):
    """A refusal in the gate's own words, with the fields of its reply."""


class Cancelled(BaseException):
    """Nobody wants this call any more. It is no Exception, so that no agent's code hides it."""


def refusal(error: str, message: str, **fields: Any) -> Refusal:
    made = GateRefusal(message)
    made.fields = {"error": error, **fields}
    return made


def invalid(details: Mapping[str, str]) -> Refusal:
    """A refusal that lists what is wrong, input by input."""
    message = " ".join(f"{name}: {fault}" for name, fault in details.items())
    return refusal("validation_failed", message, reason=message, details=dict(details))


def nearest(name: object, known: Iterable[str]) -> str:
    matches = get_close_matches(str(name)[:100].lower(), list(known), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def excerpt(value: object, depth: int = 3) -> Any:
    """Whatever a client sent, cut short and made safe to record and to send back."""
    if isinstance(value, str):
        return shorten(value, 500).encode("utf-8", "backslashreplace").decode()
    if isinstance(value, int) and abs(value) > MAX_INTEGER:
        return shorten(str(value), 100) if value.bit_length() < 10_000 else "(a huge number)"
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict) and depth:
        return {excerpt(str(k)): excerpt(v, depth - 1) for k, v in islice(value.items(), 20)}
    if isinstance(value, list | tuple) and depth:
        return [excerpt(item, depth - 1) for item in value[:20]]
    return value if isinstance(value, int | float | None) else f"({type(value).__name__})"


def action_error(message: str, error_type: str) -> Refusal:
    """The refusal for a fault in the agent's own code."""
    return refusal("action_error", message, error_type=error_type, error_message=message)


def is_authors_file(file: str) -> bool:
    libraries = os.path.dirname(os.__file__), "site-packages", "dist-packages", "<frozen"
    return not any(part in file for part in ("dict_machine", *libraries))


def error_location(error: BaseException) -> str:
    """The file and line to look at: the deepest one that is the author's, and not a library's."""
    places = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    not_ours = [place for place in places if "dict_machine" not in place[0]]
    own = [place for place in places if is_authors_file(place[0])]
    file, line = (own or not_ours or places)[-1]
    return f"{printable(os.path.basename(file))}:{line}"


def crash_refusal(culprit: str, error: BaseException) -> Refusal:
    """An exception's text may quote a password or a key, so only stderr gets it."""
    frames = error.__traceback__
    while frames and frames.tb_next and "dict_machine" in frames.tb_frame.f_code.co_filename:
        frames = frames.tb_next  # A student should see their own line, and not ours.
    for line in "".join(format_exception(type(error), error, frames)).splitlines():
        warn(line)
    kind = type(error).__name__
    return action_error(f"{culprit} raised {kind} at {error_location(error)}.", kind)


@contextmanager
def catch_user_errors(
    culprit: str, inputs: Collection[str] = (), passes: tuple[type[BaseException], ...] = ()
) -> Iterator[None]:
    """Run something that an agent's author wrote. All but what `passes` becomes a Refusal."""
    passes += KeyboardInterrupt, Cancelled, GateRefusal
    try:
        yield
    except passes:
        raise
    except Refusal as refused:
        reason = excerpt(str(refused))
        only_input = next(iter(inputs)) if len(inputs) == 1 else "inputs"
        details = {excerpt(str(refused.about or "")) or only_input: reason}
        raise refusal("validation_failed", reason, reason=reason, details=details) from None
    except BaseException as error:  # sys.exit too: it must not end the server.
        raise crash_refusal(culprit, error) from None
