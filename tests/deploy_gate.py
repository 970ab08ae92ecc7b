"""A release that cannot be deployed until its tests have passed: python deploy_gate.py play"""

from typing import Annotated, Literal

from dict_machine import START, Graph, Input, Machine, Refusal, State, run


def tests_passed(release: State) -> bool:
    """The latest test run must have no failures."""
    return bool(release["failures"] == 0)


GRAPH: Graph = {
    START: ["build"],
    "build": ["run_tests", "abandon"],
    "run_tests": [("deploy", tests_passed), "build", "abandon"],
    "deploy": [],
    "abandon": [],
}


def build(release: State, version: Annotated[str, "such as 1.4.0"]) -> State:
    """Build a version. It has to be tested afresh."""
    if " " in version:
        raise Refusal("A version has no spaces.")
    return {"stage": "built", "version": version, "failures": None}


def run_tests(release: State, failures: Annotated[int, Input(minimum=0)]) -> State:
    """Report how many tests failed."""
    return {"stage": "tested", "failures": failures}


def deploy(release: State, target: Literal["staging", "production"]) -> State:
    """Release the build."""
    return {"stage": "deployed", "target": target}


def abandon(release: State, reason: str | None = None) -> State:
    """Give up on this release."""
    return {"stage": "abandoned", "reason": reason}


MACHINE = Machine(
    "deploy-gate",
    GRAPH,
    [build, run_tests, deploy, abandon],
    irreversible={"deploy"},
    description="Release a version: build it, test it, and deploy it only if the tests pass.",
)

if __name__ == "__main__":
    run(MACHINE)
