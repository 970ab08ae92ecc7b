"""Who may call a shared server. A token is never printed, logged or recorded."""

import hmac
import json
import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ledger import CommandError, create_private, warn

SHORTEST_TOKEN = 16  # characters
MAX_TOKEN_FILE_BYTES = 1_000_000
CALLER_NAME_KEY = "coffee_agents.caller"  # in a request's ASGI scope

Names = dict[bytes, str | None]  # The caller that has each token. A shared token has no name.


class Tokens(NamedTuple):
    read: Callable[[], Names]  # Every token that it gives has passed check_token.
    where: str  # A sentence that tells the operator where they are.
    in_a_shell: str  # What a shell expands to one.


def find_tokens(callers_file: Path | None, variable: str, own_file: Path) -> Tokens:
    """From the file of named callers; or else the variable; or else a file that we make."""
    if callers_file:
        where = f"Each caller has a token of its own in {callers_file}, and sets {variable} to it."
        tokens = Tokens(lambda: named_tokens(callers_file), where, f"${variable}")
    elif text := os.environ.get(variable):
        where = f"Its token is in {variable}."
        tokens = Tokens(lambda: {check_token(text, variable): None}, where, f"${variable}")
    else:
        make_token(own_file)
        tokens = Tokens(
            lambda: {check_token(read_private_file(own_file), str(own_file)): None},
            f"Its token is in {own_file}.",
            f"$(cat {shlex.quote(str(own_file))})",
        )
    if not tokens.read():  # This also stops a server with a bad token from starting.
        raise CommandError(f"{callers_file} has no line of NAME TOKEN.")
    return tokens


def read_private_file(path: Path) -> str:
    with path.open("rb", buffering=0) as file:  # It is read whole, and for each request.
        found = os.fstat(file.fileno())
        if os.name == "posix" and found.st_mode & 0o077:
            raise CommandError(f"Others can read or write {path}. Run `chmod 600` on it.")
        if found.st_size > MAX_TOKEN_FILE_BYTES:
            raise CommandError(f"{path} may take at most {MAX_TOKEN_FILE_BYTES:,} bytes.")
        data = file.read()
    return data.decode(json.detect_encoding(data), "replace")


def check_token(text: str, where: str) -> bytes:
    token = text.strip()
    if not re.fullmatch(f"[!-~]{{{SHORTEST_TOKEN},}}", token):
        needs = f"at least {SHORTEST_TOKEN} characters of ASCII, with no spaces"
        raise CommandError(f"{where}: the token is too short, or cannot be sent. It needs {needs}.")
    return token.encode()


def make_token(path: Path) -> None:
    """Write a new token, unless there is one. Of two servers that start at once, one wins."""
    import secrets

    if path.exists():
        return
    draft = path.with_name(f"{path.name}.{os.getpid()}.part")
    create_private(draft)
    try:
        draft.write_text(secrets.token_urlsafe(32) + "\n")
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink()


def named_tokens(path: Path) -> Names:
    return parse_named_tokens(read_private_file(path), path)


@lru_cache(maxsize=1)  # The file is read for each request, but seldom changes.
def parse_named_tokens(text: str, path: Path) -> Names:
    """Lines of NAME TOKEN. No error quotes a line, since any word of it may be a token."""
    names: Names = {}
    for number, line in enumerate(text.splitlines(), 1):
        where = f"{path}, line {number}"
        words = re.sub(r"(^|\s)#(\s.*|$)|^\s*#.*", "", line).split()
        if not words:
            continue
        if len(words) != 2 or not re.fullmatch(r"[\w.@-]{1,40}", words[0]):
            name = "A name has at most 40 letters, digits, dots, dashes or @"
            raise CommandError(f"{where}: expected a name, a space and a token. {name}.")
        token = check_token(words[1], where)
        if token in names:
            raise CommandError(f"{where}: the token is repeated from an earlier line.")
        names[token] = words[0]
    return names


def with_tokens(app: Any, read_names: Callable[[], Names]) -> Any:
    """An ASGI app that lets through only the requests that bear a token.

    The tokens are read for each request, so one that is taken out stops working at once.
    """
    last_trouble = ""

    def names_now() -> Names:
        nonlocal last_trouble
        try:
            names = read_names()
        except (CommandError, OSError) as error:
            # To go on with the tokens of before would keep one that was meant to be revoked.
            if str(error) != last_trouble:
                warn(f"Every caller is refused until this is mended: {error}")
            last_trouble = str(error)
            return {}
        last_trouble = ""
        return names

    async def guarded(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await app(scope, receive, send)
            return
        scheme, _, offered = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        for token, name in names_now().items():
            if scheme.lower() == b"bearer" and hmac.compare_digest(offered.strip(), token):
                await app(scope | {CALLER_NAME_KEY: name}, receive, send)
                return
        headers = [(b"www-authenticate", b"Bearer"), (b"content-type", b"text/plain")]
        await send({"type": "http.response.start", "status": 401, "headers": headers})
        await send({"type": "http.response.body", "body": b"Send Authorization: Bearer TOKEN.\n"})

    return guarded
