"""Erasing at a person's request: find where the words are, say so, ask, and erase.

A model can also write outside its session: after a reset, or by naming a wrong session or none.
Nothing ties those entries to the work, so they are erased only if they quote words that no other
work has. Whatever else may hold the words is left, and listed with the command that erases it.
"""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta

from dict_machine.commands.options import (
    SESSION_HELP,
    Family,
    flag,
    option,
)
from dict_machine.serving.describe import Agent
from ledger import CommandError, Entry, Ledger, Options, say, summarize, trusted, with_progress

ERASE_COMMANDS = Family()

# In characters: a phrase that raises a suspicion, and a whole text and a sentence that are proof.
SHORTEST_SIGN, SHORTEST_QUOTE, SHORTEST_QUOTED_SENTENCE = 12, 16, 40
STOCK_PHRASE_ABOVE = 20  # A phrase that is in more places than this is no sign of anything.
AT_WORK_FOR = timedelta(minutes=30)  # After each entry of a session that has not ended.
SESSION_ENDS = "finished", "closed", "erased"
WORDY_FIELDS = "action", "inputs", "changed", "appended", "returned"


def with_forks(ledger: Ledger, session: str) -> list[Entry]:
    """The entries of a session, of those that it came from, and of those that went on from it."""
    found: dict[str, list[Entry]] = {}
    session = ledger.history(session)[0]["session"]
    while session not in found and (own := ledger.own_entries(session)):
        found[session] = own
        session = next((e["continued_in"] for e in own if "continued_in" in e), session)
    return [entry for own in found.values() for entry in own]


def entries_at(ledger: Ledger, place: str) -> list[Entry]:
    """A place is a session with its forks, or one entry, such as "seq:12"."""
    if not (seq := re.fullmatch("seq:([0-9]{1,18})", place)):
        return with_forks(ledger, place)
    return list(filter(None, [ledger.entry(int(seq[1]))]))


def texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from texts_in(item)
    else:
        yield str(value)


def phrases_in(texts: Iterable[str], shortest: int, shortest_sentence: int) -> set[str]:
    """How each text and each of its first sentences begins, as that would stand in JSON."""
    phrases = set()
    for text in texts:
        sentences = map(str.strip, re.split(r"[.!?](?!\S)|\n", text[:8_000]))
        phrases |= {sentence for sentence in sentences if len(sentence) >= shortest_sentence}
        if len(text) >= shortest:
            phrases.add(text)
    return {json.dumps(phrase[:200])[1:-1] for phrase in phrases}


def strangers(ledger: Ledger, own: set[int]) -> Iterator[tuple[str, Entry, bool]]:
    """Each entry but these, with its place, and whether it began that place during the work."""
    places: dict[str, str] = {}  # For each session, the first of its line of forks.
    ended, at_work_until = set(), ""
    for entry in with_progress(ledger.entries(), "searching entry"):
        session = entry["session"]
        is_alone = not session or (session in ended and entry["refused"])
        place = f"seq:{entry['seq']}" if is_alone else places.setdefault(session, session)
        if "continued_in" in entry:
            places[entry["continued_in"]] = place
        if "continued_in" in entry or "finished" in entry:
            ended.add(session)
        if entry["seq"] not in own and "erased_by" not in entry:
            yield place, entry, (is_alone or "initial" in entry) and entry["ts"] < at_work_until
        elif entry["seq"] in own and not is_alone:
            until = datetime.fromisoformat(trusted(entry)["ts"]) + AT_WORK_FOR
            at_work_until = "" if session in ended else until.isoformat()


def search_for(
    ledger: Ledger, own: list[Entry], words: list[str] | None
) -> tuple[set[str], dict[str, str]]:
    """The places that quote some work, and those that are suspect, each with the reason."""
    inputs = list(texts_in([entry["inputs"] for entry in own]))
    quotable = inputs if words is None else words
    quotes = phrases_in(quotable, SHORTEST_QUOTE, SHORTEST_QUOTED_SENTENCE)
    phrases = quotes | phrases_in(inputs + quotable, SHORTEST_SIGN, SHORTEST_SIGN)
    found = defaultdict[str, set[str]](set)  # For each phrase, the places that have it.
    other_work, records, meanwhile = set(), set(), set()
    for place, entry, began_meanwhile in strangers(ledger, {entry["seq"] for entry in own}):
        if not entry["refused"] and (words is None or "topic" in entry):
            other_work.add(place)
        if not (entry["refused"] or entry["session"]):  # The agent's own, such as another ticket.
            records.add(place)
        if began_meanwhile:
            meanwhile.add(place)
        text = json.dumps([entry.get(field) for field in WORDY_FIELDS])
        for phrase in phrases:
            if phrase in text:
                found[phrase].add(place)

    quoting, suspects = set(), dict.fromkeys(meanwhile - other_work, "began during the work")
    for phrase, places in found.items():
        if phrase not in quotes:
            places -= other_work
        if phrase in quotes and other_work.isdisjoint(places):
            quoting |= places - records
        elif len(places) <= STOCK_PHRASE_ABOVE:
            suspects |= dict.fromkeys(places, "has some of the same words")
    left = sorted(suspects.keys() - quoting - records)
    return quoting, {place: suspects[place] for place in left}


def erase_work(
    ledger: Ledger,
    title: str,
    places: Callable[[], Iterable[str]],
    erase: Callable[[set[int]], object],
    *,
    yes: bool,
    words: list[str] | None = None,
) -> None:
    """Erase some work, and the refusals that quote it, once a person has agreed.

    `places` gives its sessions, and "seq:N" for each of its other entries. It is called again with
    the store locked, before `erase` is given the seqs to pass to Ledger.erase. With `words`, a
    quotation must be of those, and any session that has one and has no topic is erased too.
    """
    own = [entry for place in places() for entry in entries_at(ledger, place)]
    ledger.check_erasable({entry["seq"] for entry in own})  # Before anybody is asked in vain.
    quoting, suspects = search_for(ledger, own, words)
    what = f"{title}, and what quotes it ({', '.join(sorted(quoting))})" if quoting else title
    if not yes:
        say(f"This would erase {what}. It cannot be undone.")
        if not (sys.stdin and sys.stdin.isatty()):
            raise CommandError("There is no terminal to ask, so nothing was erased. Give --yes.")
        print("Go on? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise CommandError("Nothing was erased.")
    with ledger.writing():
        doomed = (entry for place in {*places(), *quoting} for entry in entries_at(ledger, place))
        erase({entry["seq"] for entry in doomed})
    say(f"Erased {what}. Backups and earlier exports may still hold it.")
    if suspects:
        say("These were left, but may hold its words. Read each with `logs` before you erase it.")
    for place, why in suspects.items():
        say(f"  {place} {why}: sessions erase {place}")


@ERASE_COMMANDS.add(
    "sessions erase",
    option("session", metavar="ID", help=f"{SESSION_HELP}; or seq:N for a refusal"),
    flag("--yes", "do not ask first"),
)
def sessions_erase_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Erase the inputs and state of a session and its forks, for good."""
    place = options.session
    if re.fullmatch("seq:[0-9]{1,18}", place):
        title = f"the refusal at {place}"
        refusals = [entry for entry in entries_at(ledger, place) if entry["refused"]]
        if not refusals:
            raise CommandError(f"There is no refusal at {place}.")
        session = refusals[0]["session"]
        if session and summarize(ledger.history(session))["status"] not in SESSION_ENDS:
            raise CommandError(f"That refusal is in session {session}. Erase all of it, or none.")
    else:
        place = ledger.resolve(place)
        forks = dict.fromkeys(entry["session"] for entry in with_forks(ledger, place))
        del forks[place]
        title = f"session {place}"
        if forks:
            title += f" with the sessions that share its steps ({', '.join(forks)})"

    def erase(seqs: set[int]) -> None:
        ledger.erase(seqs, "erase_session", {})

    erase_work(ledger, title, lambda: [place], erase, yes=options.yes)
