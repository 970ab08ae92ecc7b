"""Cut the last two entries off an exported ledger: python cut.py tail/ledger.jsonl"""

import sys
from pathlib import Path

if len(sys.argv) != 2 or not (sys.argv[1].endswith(".jsonl") and Path(sys.argv[1]).is_file()):
    sys.exit("Name a file that `export` wrote, such as: python cut.py tail/ledger.jsonl")

export = Path(sys.argv[1])
entries = export.read_bytes().splitlines(keepends=True)
export.write_bytes(b"".join(entries[:-2]))
print(f"It had {len(entries)} entries, and now has {len(entries[:-2])}.")
