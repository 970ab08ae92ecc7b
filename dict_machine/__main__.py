"""python -m dict_machine wrap: the one command that needs no agent."""

import sys

from dict_machine.wrap.new_file import wrap_main

if __name__ == "__main__":
    sys.exit(wrap_main())
