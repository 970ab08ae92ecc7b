"""The agent that growth.py times: plain steps, effects and approvals, in sessions of any length."""

from dict_machine import START, Machine, run

ANY_TIME = ["note", "write_file", "send", "finish"]
GRAPH = {START: ANY_TIME, "note": ANY_TIME, "write_file": ANY_TIME, "send": ANY_TIME, "finish": []}


def note(state, text: str):
    return {"note": text}


def write_file(state, path: str, content: str = ""):
    return {"path": path}


def send(state, to: str):
    if to == "nobody":
        raise TimeoutError  # This leaves the call in doubt.
    return {"to": to}


def finish(state):
    return {}


MACHINE = Machine(
    "growth",
    GRAPH,
    [note, write_file, send, finish],
    effects={"write_file", "send"},
    once={"write_file": "path"},
    approvals={"write_file": True},
)


def main():
    run(MACHINE, demo=[("note", {"text": "Hello"}), ("finish", {})])


if __name__ == "__main__":
    main()
