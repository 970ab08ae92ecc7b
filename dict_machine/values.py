"""JSON values, which are all that a state or an input may hold: copying and comparing them."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ledger import PLAIN_JSON, refuse_repeated_keys, sorted_json

State = dict[str, Any]

MAX_INTEGER = 2**53 - 1  # beyond this, JavaScript clients round
MAX_STATE_DEPTH = 50  # levels of nesting


def digits_if_large(digits: str) -> int | str:
    number = int(digits)
    return digits if abs(number) > MAX_INTEGER else number


def int_if_whole(digits: str) -> int | float:
    number = float(digits)
    return int(number) if number.is_integer() else number


# Every step uses these several times, and to make one costs as much as to use it.
STRICT_ENCODER = json.JSONEncoder(allow_nan=False, ensure_ascii=False)
STRICT_DECODER = json.JSONDecoder(object_pairs_hook=refuse_repeated_keys)  # such as 7 and "7"
CLIENT_DECODER = json.JSONDecoder(parse_int=digits_if_large)


def levels_of(value: object) -> Iterator[list[Any]]:
    """The dicts and lists at each depth of a value, the outermost first."""
    level: list[Any] = [value]
    while level := [item for item in level if isinstance(item, (dict, list, tuple))]:
        yield level
        level = [part for it in level for part in (it.values() if isinstance(it, dict) else it)]


def as_state(value: object) -> State:
    """A copy of the value as the ledger will give it back. It raises if JSON cannot hold it."""
    if not isinstance(value, dict):
        got = type(value).__name__
        raise TypeError(f"expected a dict of what changed ({{}} for nothing), got a {got}")
    text = STRICT_ENCODER.encode(value)
    text.encode()  # This refuses a lone surrogate, which no client could be sent.
    state: State = STRICT_DECODER.raw_decode(text)[0]
    if any(islice(levels_of(state), MAX_STATE_DEPTH, None)):
        raise ValueError(f"the state may be nested at most {MAX_STATE_DEPTH} deep")
    return state


def copy_state(state: State) -> State:
    copy: State = PLAIN_JSON.raw_decode(sorted_json(state))[0]
    return copy


def for_a_client(value: Any, sort_keys: bool = False) -> Any:
    """A copy in which a number that JavaScript would round, such as a 64-bit id, is text."""
    text = sorted_json(value) if sort_keys else json.dumps(value)
    return CLIENT_DECODER.raw_decode(text)[0]


def normalize_numbers(value: object) -> Any:
    """A copy with 1 for 1.0, since JSON has only one kind of number."""
    return json.loads(sorted_json(value), parse_float=int_if_whole)


def same_json(one: object, other: object) -> bool:
    """Whether two values are equal in JSON, where 1 is 1.0 but is not true."""
    if one != other or isinstance(one, str):
        return one == other
    return sorted_json(normalize_numbers(one)) == sorted_json(normalize_numbers(other))


# The ledger sorts keys. Their order can still matter, as it does in {"sort": {"votes": 1, ...}}.


def key_order(value: object) -> Iterator[str]:
    """Every key in a value, in the order in which it is written."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from key_order(item)
    elif isinstance(value, list):
        for item in value:
            yield from key_order(item)


def in_key_order(value: Any, keys: Iterator[str]) -> Any:
    """A copy of the value with its keys in the order that `key_order` gave."""
    if isinstance(value, dict):
        return {key: in_key_order(value[key], keys) for key in islice(keys, len(value))}
    if isinstance(value, list):
        return [in_key_order(item, keys) for item in value]
    return value
