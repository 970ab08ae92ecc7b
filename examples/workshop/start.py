"""Make the folder `workshop`, with a copy of each starter file. It replaces nothing."""

import shutil
from pathlib import Path

STARTERS = Path(__file__).resolve().parent
WORKSHOP = STARTERS.parent.parent / "workshop"
TINY_AGENT = "../tiny_agent.py"
FOLDERS = {
    ".": [TINY_AGENT, "../refund_agent.py", "client.py", "forge.py", "cut.py"],
    "graph": [TINY_AGENT],
    "tamper": [TINY_AGENT],
    "crash": [TINY_AGENT, "card.py"],
    "doubt": ["till.py", "card.py"],
    "guard": ["news.py"],
}

for folder, files in FOLDERS.items():
    (WORKSHOP / folder).mkdir(exist_ok=True)
    for file in files:
        copy = WORKSHOP / folder / Path(file).name
        if not copy.exists():
            shutil.copy(STARTERS / file, copy)
print(f"The starter files are in {WORKSHOP}")
