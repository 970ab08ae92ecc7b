"""Claims that need a person."""

import claims_agent
from support import walk

CLAIMS = claims_agent.__file__


def ask_to_pay(claims, note="", claim=""):
    """Take a new claim as far as its payment, and return the seq of the request."""
    claims.reset_session()
    notes = {"open_claim": {"note": claim}}
    walk(claims, [(action, notes.get(action, {})) for action in claims_agent.TO_THE_PAYMENT])
    return claims.step("pay_out", {"note": note})["approval"]


def leave_in_doubt(claims):
    """Let an approved payment fail, and return the seq of its intent."""
    claims.approve(ask_to_pay(claims, "crash"), by="ana")
    return claims.step("pay_out", {"note": "crash"})["attempt"]["seq"]
