"""`dlq report`, as an operator uses it in a real browser."""

import random
import re
from contextlib import closing
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from policyloop import ToolError
from policyloop.cli import dlq_report, main
from policyloop.store import Store
from policyloop.store.rows import Prepared
from policyloop.testing import api_error, call
from tests.dlq.letters import ESCAPES, hostile, make_letter, words_of
from tests.support.browser import PHONE, fits_its_width, screenshot
from tests.support.runs import Driver, Shop, engine_for, rule

MARKUP = "<!--<script></script><img src=x onerror=\"document.title='ran'\"> $data $script ' $(echo ran) `echo ran`"
START = datetime(2026, 3, 2, 6, tzinfo=UTC).timestamp()
TENANTS = ["acme", "globex", "O'Neil & Sons", *(f"shop-{n}" for n in range(17))]
POLICY = "name = 'support'\n[tools.lookup]\neffect = 'read'\n"
POLICY += rule("tool_call", "ask", "call.input.amount > 100", id="large-charge", tools=["charge"])
POLICY += rule("tool_error", "trip", id="vendor-down", reason="The vendor is down.")


@pytest.fixture(scope="module")
def outage(tmp_path_factory):
    """3,000 letters, copied from real runs: a day with an outage in its fourth hour."""
    folder, rng = tmp_path_factory.mktemp("outage"), random.Random(13)
    looks = ["Let me look.", call("lookup", {"key": "A-17"}), call("lookup", {"key": "address"})]
    with engine_for(POLICY, store=folder / "runs.db") as engine:
        runs = [
            Driver()(
                [looks, call("lookup", {"key": "stock"})],
                Shop(0, 0, ToolError("503 from the warehouse")).tools,
                engine=engine,
            ),
            Driver()([looks, api_error(402)], Shop().tools, engine=engine),
            Driver()([looks, call("charge", {"amount": 5})], Shop(0, 0, TimeoutError()).tools, engine=engine),
            Driver()([looks, call("charge", {"amount": 900})], Shop().tools, engine=engine),
        ]
    letters = []
    for number in range(3000):
        letter = rng.choices(runs, [12, 4, 2, 1])[0].state
        hours = rng.uniform(3, 4) if letter["rule"] == "vendor-down" and number % 3 == 0 else rng.uniform(0, 24)
        context = {"tenant": rng.choices(TENANTS, range(40, 0, -2))[0], "plan": rng.choice(["free", "pro"])}
        opening = {
            "role": "user",
            "content": f"Please refund order N{number}X. It came {rng.choice(['late', 'torn'])}.",
        }
        own = {"id": f"dl_{number:020x}", "first_id": f"dl_{number:020x}", "created_at": START + hours * 3600}
        letters.append(letter | own | {"context": context, "messages": [opening, *letter["messages"][1:]]})
    with closing(Store(folder / "outage.db")) as store, pytest.MonkeyPatch.context() as patch:
        store.database.batch([statement for letter in letters for statement in Prepared(letter).insert()])
        patch.setenv("POLICYLOOP_STORE", str(folder / "outage.db"))
        CliRunner().invoke(main, ["dlq", "report", "-o", str(folder / "page.html")], catch_exceptions=False)
    return letters, folder


@pytest.fixture
def report(dlq, tmp_path, new_page):
    def write_and_open(*arguments):
        dlq("report", "-o", tmp_path / "page.html", *arguments)
        return new_page((tmp_path / "page.html").as_uri())

    return write_and_open


def assert_shows(page, letters):
    """The tiles, the tables, the chart and the list all tell of these letters."""
    paused = sum(letter["status"] == "paused" for letter in letters)
    unknown = sum(letter["unknown_write"] for letter in letters)
    totals = [len(letters), len(letters) - paused - unknown, paused, unknown, 0]
    expect(page.locator("#tiles b")).to_have_text([f"{total:,}" for total in totals])
    causes = page.locator("#causes .number").all_text_contents()
    bars = page.locator(".bars button").evaluate_all("bars => bars.map(bar => bar.title.split(' ').at(-2))")
    assert [sum(int(each.replace(",", "")) for each in counts) for counts in (causes, bars)] == [len(letters)] * 2
    newest = sorted(letters, key=lambda letter: -letter["created_at"])[:100]
    assert listed(page) == [letter["id"] for letter in newest]


def listed(page):
    return page.locator(".letter").evaluate_all("letters => letters.map(letter => letter.dataset.id)")


def typed(scope, verb):
    commands = scope.locator("code").all_text_contents()
    return words_of(next(command for command in commands if command.startswith(f"policyloop dlq {verb}")))


def test_filters_add_up_and_the_address_keeps_them(outage, new_page, dlq, monkeypatch):
    letters, folder = outage
    monkeypatch.setenv("POLICYLOOP_STORE", str(folder / "outage.db"))
    page = new_page((folder / "page.html").as_uri())
    assert_shows(page, letters)
    screenshot(page, "report")

    page.get_by_title("vendor-down lookup").click()
    of_cause = [one for one in letters if (one["rule"], one["tool"]) == ("vendor-down", "lookup")]
    assert_shows(page, of_cause)
    page.locator(".bars").get_by_title("2026-03-02 09:00:00").click()
    of_hour = [one for one in of_cause if 3 <= (one["created_at"] - START) / 3600 < 4]
    assert_shows(page, of_hour)
    page.get_by_title(TENANTS[2], exact=True).click()
    of_tenant = [one for one in of_hour if one["context"]["tenant"] == TENANTS[2]]
    assert_shows(page, of_tenant)
    expect(page.locator(".letter").first).to_be_in_viewport()
    page.get_by_text("Commands for these letters").click()
    screenshot(page, "report-filtered")
    assert "--rule" in typed(page.locator("#bulk"), "redrive --dry-run")
    assert {one["id"] for one in dlq.json(*typed(page.locator("#bulk"), "redrive --dry-run"))["letters"]} == set(
        listed(page)
    )

    page.get_by_label("Search").fill('  TORN "refund" a-17')
    torn = [one for one in of_tenant if "torn" in one["messages"][0]["content"]]
    assert 0 < len(torn) < len(of_tenant)
    page.reload()
    assert_shows(page, torn)
    planned = dlq.json(*typed(page.locator("#bulk"), "redrive --dry-run"))["letters"]
    assert {one["id"] for one in planned} == {one["id"] for one in torn}
    page.go_back()
    assert_shows(page, of_hour)
    page.locator("#chips").get_by_text("from 2026").click()
    assert_shows(page, of_cause)
    page.get_by_title("Clear the filters").click()
    assert_shows(page, letters)

    page.locator("#key").select_option("context.plan")
    page.get_by_title("pro, 2026-03-02 07:00:00").click()
    in_cell = [
        one for one in letters if one["context"]["plan"] == "pro" and 1 <= (one["created_at"] - START) / 3600 < 2
    ]
    assert_shows(page, in_cell)


def test_the_runs_that_need_a_person(outage, new_page):
    letters, folder = outage
    page = new_page(
        (folder / "page.html").as_uri(), color_scheme="dark", permissions=["clipboard-read", "clipboard-write"]
    )
    page.get_by_text("with an unknown write").click()
    unknown = [letter for letter in letters if letter["unknown_write"]]
    assert_shows(page, unknown)
    page.locator("#more").click()
    last = page.locator(".letter").last
    last.locator("summary").click()
    expect(last).to_contain_text("#2 lookup: value of address")
    letter_id = listed(page)[199]
    page.reload()
    opened = page.locator(".letter[open]")
    expect(opened).to_be_in_viewport()
    opened.get_by_text("Copy").nth(1).click()
    expect(opened).to_contain_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == f"policyloop dlq settle {letter_id} --did-not-happen"
    screenshot(page, "report-unknown")


def test_on_a_phone(outage, new_page):
    letters, folder = outage
    page = new_page((folder / "page.html").as_uri(), PHONE)
    expect(page.locator(".letter").first).to_be_in_viewport(ratio=1)
    screenshot(page, "phone")
    page.get_by_text("waiting for approval").tap()
    page.get_by_text("By time, cause and context").tap()
    page.locator("#groups").scroll_into_view_if_needed()
    assert fits_its_width(page)
    screenshot(page, "phone-overview")
    page.get_by_title("acme", exact=True).tap()
    assert_shows(page, [one for one in letters if one["pending"] and one["context"]["tenant"] == "acme"])
    first = page.locator(".letter").first
    expect(first).to_be_in_viewport(ratio=1)
    screenshot(page, "phone-filtered")
    first.locator("summary").tap()
    expect(first).to_contain_text('charge {"amount": 900')
    assert fits_its_width(page)
    first.evaluate("letter => letter.scrollIntoView()")
    screenshot(page, "phone-letter")


def test_users_text_stays_text_in_the_page_its_address_and_its_commands(local, dlq, report):
    text = MARKUP + ESCAPES.removesuffix("\ud800") + "\n#&%"
    letter = hostile(text) | {"context": {"tenant": text, "__proto__": "x", text: "y"}}
    local.put(letter)
    local.put(hostile(MARKUP + ESCAPES))
    page = report()
    page.locator("#groups .row > button").click()
    page.locator("#causes .row").click()
    page.locator(".letter summary").click()
    expect(page.locator("dd.deciding")).to_contain_text(f"{MARKUP}\\x1b[2J")
    page.reload()
    expect(page.locator("dd.deciding")).to_be_visible()
    assert (page.title(), page.locator("img").count(), listed(page)) == ("Dead letters", 0, [letter["id"]])
    words = typed(page.locator("#bulk"), "redrive --dry-run")
    assert words[words.index("--rule") + 1] == text
    assert [one["id"] for one in dlq.json(*words)["letters"]] == [letter["id"]]
    assert fits_its_width(page)


def test_search_finds_what_was_shortened_or_says_that_it_cannot(local, dlq, report, monkeypatch, tmp_path):
    monkeypatch.setattr(dlq_report, "PAGE_CHARS", 20_000)
    monkeypatch.setattr(dlq_report, "WORD_CHARS", 20_000)
    filler, many_words = "blah " * 10_000, " ".join(f"w{n}" for n in range(10_000))
    document = {"type": "document", "source": {"type": "text", "data": f"{filler} Invoice-7 {filler}"}}
    long, wordy = make_letter(id="long"), make_letter(id="wordy")
    long["messages"] += [{"role": "user", "content": f"{filler} number{n}. {filler}"} for n in range(40)]
    long["messages"].append({"role": "user", "content": [document]})
    wordy["messages"].append({"role": "user", "content": f"{many_words} O'Needle {many_words}"})
    for letter in (make_letter(id="oldest", created_at=1), long, wordy):
        local.put(letter)
    page = report("--limit", 2)
    assert (tmp_path / "page.html").stat().st_size < 100_000

    page.get_by_label("Search").fill("invoice-7 number3. number39")
    assert listed(page) == ["long"]
    page.locator(".letter summary").click()
    expect(page.locator(".story")).to_contain_text(re.compile("Where is order.*entries left out.*The vendor is down"))
    page.get_by_label("Search").fill("o'needle")
    expect(page.locator("#count")).to_have_text("No letters match.")
    expect(page.locator("#partial")).to_contain_text("2 letters may match too")
    screenshot(page, "report-partial")
    page.get_by_text("Show them").click()
    assert listed(page) == ["wordy", "oldest"]
    monkeypatch.chdir(tmp_path)
    assert dlq(*typed(page.locator("#partial"), "report")).output == "Wrote 1 letter to found.html.\n"
    page.goto((tmp_path / "found.html").as_uri())
    assert listed(page) == ["wordy"]


def test_an_empty_store_a_letter_that_cannot_be_read_and_a_mistyped_address(local, report):
    expect(report().locator("#count")).to_have_text("No letters match.")
    local.put(make_letter(id="later"))
    local.database.change("UPDATE policyloop_bodies SET body = ?", '{"version": 99}')
    page = report()
    page.goto(f"{page.url}#since=yesterday&by=nothing&open=later")
    expect(page.locator(".letter")).to_contain_text("the letter has format 99")
