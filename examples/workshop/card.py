"""A mock card reader. The power fails just after its first charge."""

import os
import sys
from pathlib import Path

STATEMENT = Path(__file__).with_name("card.log")  # This file stands for the customer's card.


def charge(amount: float) -> None:
    with STATEMENT.open("a") as statement:
        print(f"charged {amount}", file=statement)
    charges = len(STATEMENT.read_text().splitlines())
    print(f"CARD: charged {amount:.2f}. Charges so far: {charges}.", file=sys.stderr, flush=True)
    if charges == 1:
        print("CARD: the power fails.", file=sys.stderr, flush=True)
        os._exit(1)  # The process ends at once.
