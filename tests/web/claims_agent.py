"""An insurer's workflow of twenty actions, with cycles, guards, an approval and an effect."""

from dict_machine import START, Machine, run


def is_covered(claim):
    return True


GRAPH = {
    START: ["open_claim"],
    "open_claim": ["check_policy", "withdraw"],
    "check_policy": [("ask_for_papers", is_covered), "decline", "withdraw"],
    "ask_for_papers": ["read_papers", "remind", "withdraw"],
    "remind": ["remind", "read_papers", "withdraw"],
    "read_papers": ["ask_for_papers", "inspect", "estimate", "flag_fraud"],
    "inspect": ["estimate", "flag_fraud"],
    "flag_fraud": ["investigate"],
    "investigate": ["investigate", "estimate", "decline"],
    "estimate": ["make_offer", "inspect"],
    "make_offer": ["accept", "dispute"],
    "dispute": ["estimate", "mediate"],
    "mediate": ["accept", "decline"],
    "accept": ["pay_out"],
    "pay_out": ["close"],
    "decline": ["appeal", "close"],
    "appeal": ["check_policy"],
    "withdraw": [],
    "close": ["archive", "reopen"],
    "reopen": ["read_papers"],
    "archive": [],
}


def action_called(name):
    def action(claim, note: str = ""):
        if note == "crash":
            raise ConnectionError("The bank did not answer.")
        return {"stage": name} | ({"note": note} if note else {})

    action.__name__ = name
    return action


MACHINE = Machine(
    "claims-agent",
    GRAPH,
    [action_called(name) for name in GRAPH if name != START],
    effects={"pay_out"},
    approvals={"pay_out": True},
)
TO_THE_OFFER = ["open_claim", "check_policy", "ask_for_papers", "read_papers", "estimate"]
TO_THE_PAYMENT = [*TO_THE_OFFER, "make_offer", "accept"]

if __name__ == "__main__":
    run(MACHINE)
