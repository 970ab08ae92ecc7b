"""The script that takes the README's picture."""

import runpy

import pytest
from support import ROOT


@pytest.mark.browser
def test_the_readmes_picture_shows_a_refusal_and_no_path(tmp_path):
    text = runpy.run_path(ROOT / "docs/draw_page.py")["draw"](tmp_path / "page.png")
    assert "Refused" in text and "/" not in text
    header = slice(0, 24)  # It ends with the picture's size.
    taken, kept = (folder.joinpath("page.png").read_bytes() for folder in (tmp_path, ROOT / "docs"))
    assert taken[header] == kept[header]
