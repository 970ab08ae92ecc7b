"""The command line that every agent gets from run(MACHINE)."""
