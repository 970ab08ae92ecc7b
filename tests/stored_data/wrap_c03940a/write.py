"""How the files here were made: PYTHONPATH=CHECKOUT_OF_C03940A python write.py"""

import json
import os
import runpy
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).resolve().parent
MOCK = Path(os.environ["PYTHONPATH"], "tests/mock_upstream.py")

with TemporaryDirectory() as folder:
    shutil.copy(HERE / "tools.json", folder)
    # The variables, and the root as the folder, keep every path of one machine out of the file.
    os.environ |= {"PYTHON": sys.executable, "MOCK": str(MOCK), "FOLDER": folder}
    wrap = [sys.executable, "-m", "dict_machine", "wrap", "-o", HERE / "shop_gate.py"]
    subprocess.run([*wrap, "--", "${PYTHON}", "${MOCK}", "${FOLDER}"], cwd="/", check=True)
    names = runpy.run_path(str(HERE / "shop_gate.py"))
    with closing(names["SERVER"]), names["MACHINE"].open(folder) as gate:

        def in_a_new_session(action, **inputs):
            gate.current = None
            reply = gate.step(action, inputs)
            return {"session": reply["session"], "seq": reply["seq"]}

        in_a_new_session("list_items")
        said = {
            "waiting": in_a_new_session("drop_item", name="tea"),
            "approved": in_a_new_session("drop_item", name="mate", session_="back room"),
            "in_doubt": in_a_new_session("put_item", name="cocoa", then="die"),
        }
        gate.approve(said["approved"]["seq"], by="test")
    shutil.copy(Path(folder, "ledger.sqlite3"), HERE / "shop.sqlite3")
(HERE / "said.json").write_text(json.dumps(said, indent=1) + "\n")
