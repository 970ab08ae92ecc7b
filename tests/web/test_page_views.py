"""What each view says, and what each form records."""

import re
import shutil
import sys
from itertools import combinations
from xml.etree import ElementTree

import claims_agent
import pytest
from claims_support import CLAIMS, ask_to_pay, leave_in_doubt
from hypothesis import given, settings
from hypothesis import strategies as st
from page_support import web
from support import COFFEE, ORDER, TRIAGE, bodies, call, command, sql, verified, walk
from upstreams import edit, eventually, mock_server, relayed, tool

from dict_machine import START, Machine
from dict_machine.web.graph import graph_svg
from dict_machine.web.reader import LONG_SESSION
from dict_machine.wrap.new_file import gate_source
from triage_agent import next_ticket

SVG = "{http://www.w3.org/2000/svg}"


def reloads(page):
    return 'http-equiv="refresh"' in page.html


def sessions_in(page):
    return re.findall(r'href="session\?id=(\w+)"', page.html)


def marks_in(page):
    marked = re.findall(r'<g class="(\w+)"><rect [^>]*></rect><text [^>]*>(\w+)', page.html)
    return {action: mark for mark, action in marked if mark != "plain"}


# ---- Deciding ------------------------------------------------------------------------------------


def test_an_empty_store_says_what_to_do_and_is_not_created(site, home):
    for view in "", "live", "sessions":
        assert re.search("Nothing has happened yet.* play --home", site.get(view).text)
    assert "Nothing has been decided" in site.get("decisions").text
    assert "no entries to verify" in site.get("verify").text
    assert reloads(site.get()) and not home.exists()


def test_doubts_come_first_and_each_call_is_shown_whole(claims, site):
    note = "Dear Ms Müller,\n  " + "x" * 50_000 + " end"
    older, newer = ask_to_pay(claims, note, "C-1042"), ask_to_pay(claims)
    doubt = leave_in_doubt(claims)
    page = site.get()
    assert re.findall(r"(\d+) is (?:in doubt|waiting)", page.text) == [
        *map(str, (doubt, older, newer))
    ]
    assert "<title>(3) claims-agent</title>" in page.html and not reloads(page)
    assert "may still be at work" in page.text
    text = site.get(f"entry?seq={older}").text
    for part in "Müller,\\n " + "x" * 50_000 + " end", "C-1042", "make_offer", "lapses in 23 hours":
        assert part in text


def test_an_approval_says_what_became_of_it_and_can_be_taken_back(claims, home):
    with web(CLAIMS, home, "--by", "Ana") as site:
        seq = ask_to_pay(claims)
        page = site.get(site.enter().post(site.get().form("approve")).headers["Location"])
        assert "Approved by Ana" in page.text and "agent must repeat" in page.text
        assert site.post(page.form("reject")).status == 303
        assert claims.step("pay_out")["error"] == "rejected"

        seq = ask_to_pay(claims, "another")
        site.post(site.get().form("approve"))
        done = claims.step("pay_out", {"note": "another"})["seq"]
        page = site.get(f"entry?seq={seq}")
        assert f"it was done, at seq {done}" in page.text and "<form" not in page.html
        assert re.findall(r"(\w+) by Ana", site.get("decisions").text) == [
            *("approved", "rejected", "approved")
        ]
    assert verified(home)["ok"]


def test_an_approval_for_an_hour_covers_later_calls_until_it_is_taken_back(claims, site):
    def pay_another():
        claims.reset_session()
        walk(claims, [(action, {}) for action in claims_agent.TO_THE_PAYMENT])
        return claims.step("pay_out", {"note": "other"}).get("error")

    ask_to_pay(claims)
    assert "with any inputs" in site.get().text
    site.post(site.get().form("approve_for_an_hour"))
    assert "agent must repeat" in site.get().text
    assert pay_another() is None
    page = site.get()
    assert "lasting approval" in page.text and "lapses in 59 minutes" in page.text
    site.post(page.form("reject"))
    assert pay_another() == "awaiting_approval"


def test_a_rejection_gives_the_agent_its_reason(claims, site):
    ask_to_pay(claims)
    site.post(site.get().form("reject") | {"reason": " Falsches Konto, 100% & mehr "})
    assert claims.step("pay_out")["reason"] == "Falsches Konto, 100% & mehr"
    assert "Falsches Konto" in site.get("decisions").text


@pytest.mark.skipif(sys.platform == "win32", reason="there, an open store cannot be deleted")
def test_a_stale_form_decides_nothing_and_says_why(claims, site, home):
    def stale(form):
        before, answer = bodies(home), site.post(form)
        assert answer.status == 409 and bodies(home) == before
        return answer.text

    ask_to_pay(claims, "ten")
    page = site.get()
    seq = claims.step("pay_out", {"note": "a million"})["approval"]
    assert "it was withdrawn" in stale(page.form("approve"))
    page = site.get()
    claims.approve(seq, by="Bo")
    assert "Approved by Bo" in stale(page.form("reject"))

    seq = ask_to_pay(claims, "ten")
    page = site.get(f"entry?seq={seq}")
    shutil.rmtree(home)
    with claims_agent.MACHINE.open(home) as afresh:  # Another call gets the very same seq.
        for _ in range(seq - 9):
            afresh.reset_session()
        assert ask_to_pay(afresh, "a million") == seq
    stale(page.form("approve"))


@pytest.mark.parametrize("choice", ["happened", "not_happened"])
def test_a_doubt_is_settled(claims, site, choice):
    seq = leave_in_doubt(claims)
    form = site.get().form(choice)
    assert "not JSON" in site.post(form | {"changes": "{stage"}).text
    assert site.post(form | {"changes": "[1]"}).status == 409
    changes = '{"stage": "paid"}\r\n' if choice == "happened" else ""
    assert site.post(form | {"changes": changes}).headers["Location"] == f"entry?seq={seq}"
    stage = claims.get_session()["state"]["stage"]
    assert stage == ("paid" if changes else "accept")
    assert "Settled by" in site.get(f"entry?seq={seq}").text
    assert "settled by" in site.get("decisions").text
    assert site.post(form).status == 409


# ---- Watching and browsing -----------------------------------------------------------------------


def test_the_live_view_follows_the_newest_session(coffee, home):
    with web(COFFEE, home) as site:
        walk(coffee, ORDER)
        coffee.reset_session()
        walk(coffee, ORDER[:1])
        coffee.step("fulfill")
        page = site.enter().get("live")
        assert marks_in(page) == {
            **{"start": "done", "take_order": "now", "fulfill": "refused"},
            **dict.fromkeys(["add_modifier", "pay", "cancel"], "next"),
        }
        story = "fulfill() 'fulfill' cannot come after 'take_order'."
        assert f"Refused {story} What was allowed: add_modifier, pay, cancel" in page.text
        assert reloads(page) and "<form" not in page.html and "<button" not in page.html
        assert not reloads(site.get("live?paused=1"))

        coffee.step("pay", {"amount": 5})
        page = site.get("live")
        assert f"Refused earlier {story} What was allowed: add_modifier, pay, cancel" in page.text
        assert "What may follow: fulfill" in page.text and marks_in(page)["take_order"] == "done"


def test_a_call_that_may_have_acted_is_not_called_refused(claims, site):
    seq = leave_in_doubt(claims)
    page = site.get("live")
    assert f"Seq {seq} is in doubt" in page.text and "Refused" not in page.text
    assert marks_in(page)["pay_out"] == "in_doubt"


@pytest.mark.slow
def test_a_wrapper_gets_a_table_of_rules_and_its_waiting_call_goes_on(home, tmp_path):
    tools = [tool("look", readOnlyHint=True), tool("put-item", destructiveHint=False), tool("drop")]
    file, server = tmp_path / "shop_gate.py", mock_server(tmp_path, tools)
    file.write_text(gate_source("shop-gate", tools))
    edit(file, "look_first={}", 'look_first={"put-item": ("look", "file")}')
    flags = "--wait", "60", "--label", "staging"
    with relayed(file, home, server, *flags) as client, web(file, home) as site:
        client.call("put-item", file="menu")
        page = site.enter().get("live")
        assert "<svg" not in page.html and "Refused put-item" in page.text
        rules = "put-item effect, only after look drop effect, needs approval"
        assert rules in page.text
        call = client.begin("drop", zone="b", area="a")
        page = eventually(lambda: "Nothing is waiting" not in site.get().text and site.get())
        assert re.search('Upstream: .*staging.* zone "b" area "a"', page.text)
        site.post(page.form("approve"))
        assert client.finish(call)["result"] == {"content": []}


def test_sessions_are_searched_filtered_and_paged(claims, site):
    begun = {}
    with claims.ledger.writing():
        for number in range(60):
            claims.reset_session()
            walk(claims, [("open_claim", {"note": f"Müller_{number}%"})])
            begun[number] = claims.current
    claims.step("withdraw")
    ask_to_pay(claims)
    newest_first = [claims.current, *reversed(begun.values())]
    assert sessions_in(site.get("sessions")) == newest_first[:50]
    assert sessions_in(site.get("sessions?page=2")) == newest_first[50:]
    assert "Next page" in site.get("sessions").text
    assert "Next page" not in site.get("sessions?page=2").text
    for query, found in {
        "q=M%C3%9CLLER_42": [begun[42]],
        "q=_7%25": [begun[7]],
        f"q={begun[3]}": [begun[3]],
        "q=sha256": [],
        "status=waiting": [claims.current],
        "status=finished": [begun[59]],
        "status=open&page=2": newest_first[52:],
        "status=finished&q=ller_5": [begun[59]],
    }.items():
        assert sessions_in(site.get(f"sessions?{query}")) == found, query


def test_a_search_finds_a_session_by_the_words_of_its_ticket(triage, home, tmp_path):
    (tmp_path / "new.csv").write_text("id,subject,body\n7,Late,Where is order X-99?\n8,Hi,Hello\n")
    command(TRIAGE, "import", tmp_path / "new.csv", "--home", home)
    session = triage.use(next_ticket)["session"]
    with web(TRIAGE, home) as site:
        assert sessions_in(site.enter().get("sessions?q=x-99")) == [session]
        assert sessions_in(site.get("sessions?q=Hello")) == []


@pytest.mark.skipif(sys.platform == "win32", reason="there, an open store cannot be deleted")
def test_a_long_session_stays_current_and_loses_what_is_erased(coffee, home):
    with coffee.ledger.writing():
        walk(coffee, [("take_order", {"item": "Ann's usual"})] + ORDER[1:2] * LONG_SESSION)
    view = f"session?id={coffee.current}"
    with web(COFFEE, home) as site:
        assert "Ann's usual" in site.enter().get(view).text
        secret = coffee.step("pay", {"amount": "a card number"})["seq"]
        coffee.step("cancel")
        text = site.get(view).text
        assert "a card number" in text and "finished" in text
        assert "take_order" in site.get(f"{view}&page=3").text and "take_order" not in text
        command(COFFEE, "sessions", "erase", f"seq:{secret}", "--yes", "--home", home)
        assert "a card number" not in site.get(view).text
        shutil.rmtree(home)
        assert site.get(view).status == 404


@pytest.mark.parametrize("damage", ["replace(body, 'ten', 'two')", "'{'"])
def test_damage_is_shown_and_cannot_be_approved(claims, site, home, damage):
    seq = ask_to_pay(claims, "ten")
    assert f"Intact: {seq} entries" in site.get("verify").text
    form = site.get().form("approve")
    sql(home, f"UPDATE entries SET body = {damage} WHERE seq = ?", seq)
    assert f"seq {seq} " in site.get("verify").text and "Failed" in site.get("verify").text
    for view in "", "live", "sessions", f"session?id={claims.current}", f"entry?seq={seq}":
        assert "The ledger is damaged" in site.get(view).text, view
    assert site.post(form).status == 409


@pytest.mark.parametrize("form", ["agent", "library"])
@pytest.mark.slow
def test_it_works_in_a_vendored_copy(claims, home, tmp_path, form):
    file = tmp_path / "claims.py"
    if form == "agent":
        command(CLAIMS, "vendor", "-o", file)
    else:  # An agent's own folder is searched first.
        command(CLAIMS, "vendor", "--library", "-o", tmp_path / "dict_machine.py")
        shutil.copy(CLAIMS, file)
    assert command(file, "render", "--svg").stdout == command(CLAIMS, "render", "--svg").stdout
    seq = ask_to_pay(claims)
    with web(file, home) as site:
        assert site.enter().post(site.get().form("approve")).status == 303
        views = ["", "live", "sessions?q=a", "decisions", "verify", f"entry?seq={seq}"]
        assert {site.get(view).status for view in views} == {200}
    assert "error" not in claims.step("pay_out")


def test_other_commands_do_not_load_the_page():
    program = "import sys, coffee_agent; print(*sys.modules)"
    loaded = call(sys.executable, "-c", program, cwd=COFFEE.parent).split()
    assert not {"http.server", "dict_machine.web.views", "dict_machine.web.graph"} & set(loaded)


# ---- The picture ---------------------------------------------------------------------------------


@st.composite
def graphs(draw):
    names = [f"step{'_' * draw(st.integers(0, 12))}{n}" for n in range(draw(st.integers(1, 20)))]
    graph = {name: [] for name in [START, *names]}
    for place, name in enumerate(names):
        graph[draw(st.sampled_from([START, *names[:place]]))].append(name)
    for source in filter(graph.get, names):
        graph[source] = list({*graph[source], *draw(st.lists(st.sampled_from(names), max_size=2))})
    return graph


@given(graphs())
@settings(max_examples=25)
def test_every_action_and_edge_is_drawn_inside_the_frame_and_none_overlaps(graph):
    actions = [claims_agent.action_called(name) for name in graph if name != START]
    picture = ElementTree.fromstring(graph_svg(Machine("drawn", graph, actions)))
    labels = [text.text for text in picture.iter(f"{SVG}text")]
    assert sorted(labels) == sorted(name.strip("[]") for name in graph)
    assert len(picture.findall(f".//{SVG}path[@class='head']")) == sum(map(len, graph.values()))
    left, top, width, height = map(int, picture.get("viewBox").split())
    sides = "x", "y", "width", "height"
    boxes = [[int(rect.get(side)) for side in sides] for rect in picture.iter(f"{SVG}rect")]
    for x, y, w, h in boxes:
        assert left < x < x + w < left + width and top < y < y + h < top + height
    for one, other in map(sorted, combinations(boxes, 2)):
        assert one[1] != other[1] or one[0] + one[2] < other[0]


def test_render_prints_the_same_picture_each_time_with_guards_and_approvals():
    first, second = (command(CLAIMS, "render", "--svg", PYTHONHASHSEED=n).stdout for n in "12")
    assert first == second
    assert ">if is_covered<" in first and ">needs approval<" in first and '"guarded"' in first
