"""Erasing at a person's request: find where the words are, say so, ask, and erase.

A model can also write outside its session: after a reset, or by naming a wrong session or none.
Nothing ties those stray entries to the work, so they are erased only if they quote words that no
other work has. Whatever else may hold the words is left, and listed with the command to erase it.
"""

import json
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime, timedelta

from dict_machine.commands.launch import answers_yes, has_terminal
from dict_machine.commands.options import SESSION_HELP, Family, flag, option
from dict_machine.serving.describe import Agent
from dict_machine.session import tally_of
from ledger import CommandError, Entry, Ledger, Options, say, trusted, with_progress

ERASE_COMMANDS = Family()

SHORTEST_SIGN = 12  # characters of a shared phrase, for its place to be listed
SHORTEST_QUOTE, SHORTEST_QUOTED_SENTENCE = 16, 40  # of a whole text or a sentence, to be erased
FEW_PHRASES = 100  # Up to this many, to look for each in turn is quicker than an index.
STOCK_PHRASE_ABOVE = 20  # A phrase that is in more places than this is no sign of anything.
AT_WORK_FOR = timedelta(minutes=30)  # After each entry of a session that has not ended.
ONE_ENTRY = re.compile("seq:([0-9]{1,18})")
WORDY_FIELDS = "action", "inputs", "changed", "appended", "returned"


def entries_with_forks(ledger: Ledger, session: str) -> list[Entry]:
    """The entries of a session, of those that it came from, and of those that went on from it."""
    found: dict[str, list[Entry]] = {}
    session = ledger.history(session)[0]["session"]
    while session not in found and (own := ledger.own_entries(session)):
        found[session] = own
        session = next((e["continued_in"] for e in own if "continued_in" in e), session)
    return [entry for own in found.values() for entry in own]


def place_entries(ledger: Ledger, place: str) -> list[Entry]:
    """A place is a session with its forks, or one entry, such as "seq:12"."""
    if not (seq := ONE_ENTRY.fullmatch(place)):
        return entries_with_forks(ledger, place)
    return list(filter(None, [ledger.entry(int(seq[1]))]))


def leaf_texts(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from leaf_texts(item)
    else:
        yield str(value)


def search_phrases(
    texts: Iterable[str], shortest: int = SHORTEST_SIGN, shortest_sentence: int = SHORTEST_SIGN
) -> set[str]:
    """How each text and each of its first sentences begins, as that would stand in JSON."""
    phrases = set()
    for text in texts:
        sentences = map(str.strip, re.split(r"[.!?](?!\S)|\n", text[:8_000]))
        phrases |= {sentence for sentence in sentences if len(sentence) >= shortest_sentence}
        if len(text) >= shortest:
            phrases.add(text)
    return {json.dumps(phrase[:200])[1:-1] for phrase in phrases}


def phrase_finder(phrases: Collection[str]) -> Callable[[str], set[str]]:
    """A function that finds these phrases in a text, in a time that the text alone decides."""
    beginnings = {phrase[:SHORTEST_SIGN] for phrase in phrases}
    ordered, longest = sorted(phrases), max(map(len, phrases), default=0)
    # If a text sorts just after the first n phrases, it can begin only with one of candidates[n].
    candidates: list[list[str]] = [[]]
    for phrase in ordered:
        candidates.append([*filter(phrase.startswith, candidates[-1]), phrase])

    def find(text: str) -> set[str]:
        if len(phrases) <= FEW_PHRASES:
            return {phrase for phrase in phrases if phrase in text}
        found: set[str] = set()
        for start in range(len(text)):
            if text[start : start + SHORTEST_SIGN] in beginnings:
                rest = text[start : start + longest]
                found.update(filter(rest.startswith, candidates[bisect(ordered, rest)]))
        return found

    return find


def searchable_text(entry: Entry) -> str:
    return json.dumps([entry.get(field) for field in WORDY_FIELDS])


def is_lone_read(entry: Entry) -> bool:
    return entry["kind"] == "read" and not entry["session"]


def other_entries(ledger: Ledger, own: set[int]) -> Iterator[tuple[str, Entry, bool]]:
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


def search_for_words(
    ledger: Ledger, own: list[Entry], words: list[str] | None
) -> tuple[set[str], dict[str, str]]:
    """The places that quote some work, and those that are suspect, each with the reason."""
    inputs = list(leaf_texts([entry["inputs"] for entry in own]))
    quotable = inputs if words is None else words
    quotes = search_phrases(quotable, SHORTEST_QUOTE, SHORTEST_QUOTED_SENTENCE)
    find_phrases = phrase_finder(quotes | search_phrases(inputs + quotable))
    found = defaultdict[str, set[str]](set)  # For each phrase, the places that have it.
    queries = defaultdict[str, set[str]](set)  # The same, for the phrases of the lone reads.
    other_work, records, meanwhile = set(), set(), set()
    for place, entry, began_meanwhile in other_entries(ledger, {entry["seq"] for entry in own}):
        is_stray = entry["refused"] or is_lone_read(entry)
        if not is_stray and (words is None or "topic" in entry):
            other_work.add(place)
        if not (is_stray or entry["session"]):  # The agent's own, such as another ticket.
            records.add(place)
        if is_lone_read(entry):
            for phrase in search_phrases(leaf_texts(entry["inputs"])):
                queries[phrase].add(place)
        elif began_meanwhile:
            meanwhile.add(place)
        for phrase in find_phrases(searchable_text(entry)):
            found[phrase].add(place)
    # A model looks a name up, and then writes a sentence round it. So look the other way too.
    for phrase in phrase_finder(queries)("".join(map(searchable_text, own))):
        found[phrase] |= queries[phrase]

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
    """Erase some work, and the stray entries that quote it, once a person has agreed.

    `places` gives its sessions, and "seq:N" for each of its other entries. It is called again with
    the store locked, before `erase` is given the seqs to pass to Ledger.erase. With `words`, a
    quotation must be of those, and any session that has one and has no topic is erased too.
    """
    own = [entry for place in places() for entry in place_entries(ledger, place)]
    ledger.check_erasable({entry["seq"] for entry in own})  # Before anybody is asked in vain.
    quoting, suspects = search_for_words(ledger, own, words)
    what = f"{title}, and what quotes it ({', '.join(sorted(quoting))})" if quoting else title
    if not yes:
        say(f"This would erase {what}. It cannot be undone.")
        if not has_terminal():
            raise CommandError("There is no terminal to ask, so nothing was erased. Give --yes.")
        if not answers_yes("Go on?"):
            raise CommandError("Nothing was erased.")
    with ledger.writing():
        doomed = (
            entry for place in {*places(), *quoting} for entry in place_entries(ledger, place)
        )
        erase({entry["seq"] for entry in doomed})
    say(f"Erased {what}. Backups and earlier exports may still hold it.")
    if suspects:
        say("These were left, but may hold its words. Read each with `logs` before you erase it.")
    for place, why in suspects.items():
        say(f"  {place} {why}: sessions erase {place}")


def has_ended(ledger: Ledger, session: str) -> bool:
    return tally_of(ledger.history(session)).is_over


def check_erasable_alone(ledger: Ledger, place: str) -> None:
    """Refuse an entry whose session or topic would break without it, or still hold its words."""
    if not (entries := place_entries(ledger, place)):
        raise CommandError(f"There is no entry at {place}.")
    entry, session = entries[0], entries[0]["session"]
    if entry["kind"] == "erasure":
        raise CommandError(f"The entry at {place} is the record of an erasure, which must stay.")
    if session and not (entry["refused"] and has_ended(ledger, session)):
        advice = f"Erase all of it, with `sessions erase {session}`."
        raise CommandError(f"The entry at {place} is in session {session}. {advice}")
    if not session and "topic" in entry:  # Such as a ticket, without which its queue would fail.
        advice = "Erase all of that with the agent's own command, such as `forget`."
        raise CommandError(f"The entry at {place} is a record of '{entry['topic']}'. {advice}")


@ERASE_COMMANDS.add(
    "sessions erase",
    option("session", metavar="ID", help=f"{SESSION_HELP}; or seq:N for one entry"),
    flag("--yes", "do not ask first"),
)
def sessions_erase_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Erase the inputs and state of a session and its forks, for good."""
    place = options.session
    if ONE_ENTRY.fullmatch(place):
        check_erasable_alone(ledger, place)
        title = f"the entry at {place}"
    else:
        place = ledger.resolve(place)
        forks = dict.fromkeys(entry["session"] for entry in entries_with_forks(ledger, place))
        del forks[place]
        title = f"session {place}"
        if forks:
            title += f" with the sessions that share its steps ({', '.join(forks)})"

    def erase(seqs: set[int]) -> None:
        ledger.erase(seqs, "erase_session", {})

    erase_work(ledger, title, lambda: [place], erase, yes=options.yes)
