"""Ask the coffee agent's gate directly, with no server and no client, as a test would."""

from coffee_agent import MACHINE

with MACHINE.open("scratch") as gate:
    reply = gate.step("pay", {"amount": 5})
    print(reply["error"], reply["valid_next_actions"])
    reply = gate.step("take_order", {"item": "tea", "qty": 2})
    print(reply["state"]["total"], reply["valid_next_actions"])
