"""Edit a ledger behind its server's back: python forge.py tamper/tiny_agent.sqlite3"""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

if len(sys.argv) != 2 or Path(sys.argv[1]).name != "tiny_agent.sqlite3":
    sys.exit("Name a tiny agent's ledger, such as: python forge.py tamper/tiny_agent.sqlite3")
if not Path(sys.argv[1]).is_file():
    sys.exit(f"There is no {sys.argv[1]}. The server makes it when you take the first step.")

# A refusal changes nothing, so this is the first order that was accepted.
FIRST_ORDER = "seq = (SELECT min(seq) FROM entries WHERE body LIKE '%changed%')"
READ = f"SELECT body FROM entries WHERE {FIRST_ORDER}"
MAKE_IT_FREE = f"UPDATE entries SET body = json_set(body, '$.changed.total', 0) WHERE {FIRST_ORDER}"

with closing(sqlite3.connect(sys.argv[1])) as db:
    for (body,) in db.execute(READ).fetchall():
        print("before:", body)
    db.execute(MAKE_IT_FREE)
    db.commit()
    for (body,) in db.execute(READ).fetchall():
        print("after: ", body)
