"""For agents that import `run` from here. New ones write `from dict_machine import run`."""

from dict_machine import run

__all__ = ["run"]
