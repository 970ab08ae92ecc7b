"""Stores for the page to show."""

import claims_agent
import pytest
from claims_support import CLAIMS
from page_support import web


@pytest.fixture
def claims(home):
    with claims_agent.MACHINE.open(home) as gate:
        yield gate


@pytest.fixture
def site(home):
    """The page of the claims agent, started in a terminal, with its link used."""
    with web(CLAIMS, home) as site:
        yield site.enter()
