"""What `wrap` must not write into a file. Each secret becomes "${NAME}", which Upstream fills in.

A word that is wrongly taken for a secret costs its owner one edit, so these rules lean that way.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dict_machine.wrap.upstream import VARIABLE

MIN_SECRET = 6  # characters. A shorter value would be found inside ordinary words.
SECRET_NAME = r"(?:token|secret|pass(?:w(?:or)?d|phrase)?|pwd|key|auth(?:orization)?"
SECRET_NAME += r"|credentials?|cookie|bearer|sig(?:nature)?|(?<![a-z])pat)"
SECRET_PARTS = [
    r"://[^/:@\s]*:([^/\s]+)@",  # scheme://user:password@host
    r"://([^/:@\s]+)@",  # scheme://token@host
    r"\b(?:Bearer|Basic) +([^\s\"']+)",
    rf"{SECRET_NAME}[\"']?\s*[=:]\s*(?!Bearer |Basic )(?:\"([^\"]+)|'([^']+)|([^\s&;]+))",
    rf"(?:^|\s)--?[\w-]*{SECRET_NAME} +(\S+)",  # An option inside `sh -c '...'`.
]
NAMING_KEYS = ("name", "required", "type", "$ref")
LONG_RUN = re.compile(r"[\w+=-]{20,}")


def is_a_path(word: str) -> bool:
    return os.sep in word and os.path.exists(word)


def secrets_in(word: str, previous: str) -> Iterator[str]:
    """The parts of one argument that look like a secret, by their place or by their form."""
    if is_a_path(word):
        return
    if re.fullmatch(rf"(?i)--?[\w-]*{SECRET_NAME}", previous) and not word.startswith("--"):
        yield word
    for found in re.finditer(rf"(?is)\A[\w-]*{SECRET_NAME}[=:] *(?!Bearer |Basic )(\S.*)", word):
        yield found[1]
    for pattern in SECRET_PARTS:
        for found in re.finditer(pattern, word, re.IGNORECASE):
            yield found[found.lastindex or 0]
    for run in LONG_RUN.findall(word):
        if len(re.findall("[0-9][A-Za-z]|[a-z][A-Z]", run)) >= 3:  # No name is this jumbled.
            yield run


def with_variables(
    command: Sequence[str], passed_on: Sequence[str], prefix: str
) -> tuple[list[str], dict[str, str]]:
    """The command with a variable in place of each secret, and the secrets that the server gets."""
    named = {*passed_on, *VARIABLE.findall(" ".join(command))}
    named |= {name for name in os.environ if re.search(f"(?i){SECRET_NAME}$", name)}
    secrets = {name: os.environ[name] for name in sorted(named & os.environ.keys())}
    secrets = {name: value for name, value in secrets.items() if not is_a_path(value)}
    words, count = without_secrets(list(command), secrets), 0
    for place in range(1, len(words)):
        for secret in secrets_in(words[place], words[place - 1]):
            if secret in words[place] and not VARIABLE.search(secret):
                count += 1
                name = f"{prefix}_SECRET_{count}"
                secrets[name] = secret
                before, _, after = words[place].rpartition(secret)
                words[place] = f"{before}${{{name}}}{after}"
    words = without_secrets(words, secrets)
    given = {*passed_on, *VARIABLE.findall(" ".join(words))}
    return words, {name: value for name, value in secrets.items() if name in given}


def without_secrets(value: Any, secrets: Mapping[str, str]) -> Any:
    """Any JSON, with each secret replaced. A server may quote one in a description or a default."""
    if isinstance(value, dict):
        # A password may be a word such as "postgres", which must stay in the name of a tool.
        names = {k: v for k, v in value.items() if k in NAMING_KEYS and not isinstance(v, dict)}
        return {key: without_secrets(item, secrets) for key, item in value.items()} | names
    if isinstance(value, list):
        return [without_secrets(item, secrets) for item in value]
    for name, secret in sorted(secrets.items(), key=lambda pair: -len(pair[1])):
        if isinstance(value, str) and len(secret) >= MIN_SECRET:
            value = value.replace(secret, f"${{{name}}}")
    return value
