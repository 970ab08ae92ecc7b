"""The two ways to say no: a MachineError to a workflow's author, and a Refusal to its caller."""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import islice
from typing import Any

from ledger import printable, shorten

MAX_INTEGER = 2**53 - 1  # beyond this, JavaScript clients round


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


def refusal(error: str, message: str, **fields: Any) -> Refusal:
    made = Refusal(message)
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


@contextmanager
def agents_code(
    culprit: str, inputs: Collection[str] = (), passes: tuple[type[Exception], ...] = ()
) -> Iterator[None]:
    """Run something that an agent's author wrote. Whatever it raises comes out as a Refusal."""
    try:
        yield
    except KeyboardInterrupt:
        raise
    except passes:
        raise
    except Refusal as no:
        if no.fields != {"error": "validation_failed"}:
            raise  # It is the gate's own, on its way through a tool.
        reason = excerpt(str(no))
        only_input = next(iter(inputs)) if len(inputs) == 1 else "inputs"
        details = {excerpt(str(no.about or "")) or only_input: reason}
        raise refusal("validation_failed", reason, reason=reason, details=details) from None
    except BaseException as error:  # sys.exit too: it must not end the server.
        kind, text = type(error).__name__, shorten(printable(str(error)), 1000)
        message = f"{culprit} raised {kind}: {text}"
        raise refusal("action_error", message, error_type=kind, error_message=text) from None
