"""Rows 49 and 62 to 64: what the API would refuse never enters a history, so no request here is refused."""

import json

import pytest

from policyloop import Tool
from policyloop.testing import ScriptedModel, call, fallback, reply, thinking
from tests.support.blocks import SEARCH_RESULT, TOOL_REFERENCE, document, image, text
from tests.support.runs import MODEL, READS, TASK, Driver, Shop, engine_for, results, rule, said

CHARGE, LOOKUP, GIVE = call("charge", {"amount": 5}), call("lookup", {"key": "a"}), call("give")
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "a"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
MORE = [{"role": "user", "content": "Go on."}]
ASK = rule("tool_call", "ask")
HINTED = "hints.careful = 'Be careful.'\n" + READS + rule("turn", "warn", hint="careful")


def kinds(blocks):
    return [block["type"] for block in blocks]


def giving(*values):
    """A tool that returns each value in turn."""
    remaining = iter(values)
    return [Tool(lambda: next(remaining), "give")]


def test_49_a_payment_before_a_fallback_is_not_made(surface):
    shop = Shop()
    declined = [thinking("No."), "Paying", call("charge", {"amount": 4})]
    outcome = surface([[*declined, fallback(), thinking("Yes."), CHARGE], "Paid."], shop.tools)
    assert (outcome.text, shop.charges) == ("Paid.", [5])
    assert kinds(outcome.messages[1]["content"]) == ["text", "fallback", "thinking", "tool_use"]


def test_49_only_the_last_model_counts_and_a_server_call_stays_if_it_has_its_result(surface):
    shop, unpaired = Shop(), {**SEARCH, "id": "srvtoolu_2"}
    outcome = surface([[SEARCH, FOUND, CHARGE, fallback(), unpaired, CHARGE, fallback(), LOOKUP], "."], shop.tools)
    assert (shop.charges, shop.lookups) == ([], ["a"])
    assert kinds(outcome.messages[1]["content"]) == [SEARCH["type"], FOUND["type"], "fallback", "fallback", "tool_use"]


def test_49_a_fallback_that_only_answers_runs_nothing(surface):
    shop = Shop()
    outcome = surface([reply(CHARGE, fallback(), "I will not.", stop_reason="end_turn")], shop.tools)
    assert (outcome.status, outcome.text, shop.charges, results(outcome.messages)) == (
        "completed",
        "I will not.",
        [],
        [],
    )


def test_49_a_person_is_not_asked_about_the_declined_call(surface):
    shop = Shop()
    paused = surface([[call("charge", {"amount": 4}), fallback(), CHARGE]], shop.tools, ASK)
    [question] = paused.pending
    surface.resume(paused.state, ["Paid."], shop.tools, ASK, approvals={question.id: True})
    assert shop.charges == [5]


def test_49_a_guards_results_answer_the_call_that_ran():
    model = ScriptedModel([[{**CHARGE, "id": "declined"}, fallback(), {**CHARGE, "id": "served"}], "Paid."])
    create = model.client().beta.messages.create
    with engine_for().guard(tools=Shop().tools, messages=TASK, model=MODEL, max_tokens=9) as guard:
        assert [each["tool_use_id"] for each in guard.step(create(**guard.request)).results] == ["served"]
        guard.step(create(**guard.request))


@pytest.mark.parametrize(("blank", "sent"), [("", " "), (" ", " "), ("\n\n", "\n\n")])
def test_62_a_blank_block_keeps_its_place_among_thinking(surface, blank, sent):
    first = surface([[blank, thinking("a"), blank, thinking("b"), LOOKUP], "Found."], Shop().tools)
    assert first.messages[1]["content"][0::2][:2] == [text(sent)] * 2
    assert surface(["Yes."], Shop().tools, messages=MORE, previous=first.state).text == "Yes."


def test_62_without_thinking_only_an_empty_block_goes(surface):
    outcome = surface([["", "\n", LOOKUP], ["Two", " ", "words"]], Shop().tools)
    assert kinds(outcome.messages[1]["content"]) == ["text", "tool_use"]
    assert outcome.messages[-1]["content"] == [text("Two"), text(" "), text("words")]


@pytest.mark.parametrize(
    ("blocks", "kept"),
    [
        ([thinking("a")], []),
        ([thinking("a"), "", thinking("b")], []),
        ([" ", "\n"], []),
        ([thinking("a"), "So far", thinking("b"), {"type": "redacted_thinking", "data": "x"}], ["thinking", "text"]),
        (["So far", thinking("a"), SEARCH], ["text"]),
    ],
)
def test_63_a_reply_cut_after_thinking_can_be_followed(surface, blocks, kept):
    cut = surface([reply(*blocks, stop_reason="max_tokens")])
    assert cut.status == "truncated"
    assert [kinds(message["content"]) for message in cut.messages[1:]] == ([kept] if kept else [])
    assert surface(["Done."], messages=MORE, previous=cut.state).text == "Done."
    assert surface.resume(cut.state, ["Done."]).text == "Done."


def test_63_a_hint_joins_search_results_as_one_of_them(surface):
    [found, hint] = said(surface([GIVE, "."], giving([SEARCH_RESULT]), HINTED))[0]
    assert found == SEARCH_RESULT
    assert (hint["content"], hint["citations"]) == ([text("Be careful.")], {"enabled": True})


def test_63_a_hint_follows_a_tool_reference(surface):
    outcome = surface([[LOOKUP, GIVE], "."], [*giving([TOOL_REFERENCE]), *Shop().tools], HINTED)
    _, result, _, hint = outcome.messages[2]["content"]
    assert result["content"] == [TOOL_REFERENCE]
    assert hint == text("Be careful.")


@pytest.mark.parametrize("block", [SEARCH_RESULT, TOOL_REFERENCE])
@pytest.mark.parametrize("policy", [HINTED, "budget.max_turns = 1"])
def test_63_nothing_follows_such_a_result_while_a_server_tool_runs(block, policy):
    outcome = Driver()([[SEARCH, GIVE], [FOUND, "."]], giving([block]), policy)
    assert kinds(outcome.messages[2]["content"]) == ["tool_result"]
    assert outcome.text


@pytest.mark.parametrize("block", [SEARCH_RESULT, TOOL_REFERENCE])
def test_63_a_guards_results_carry_the_summary_hint_legally(block):
    model, history = ScriptedModel([GIVE]), list(TASK)
    engine = engine_for("budget.max_turns = 1")
    with engine.guard(tools=giving([block]), messages=history, model=MODEL, max_tokens=9) as guard:
        while not guard.done:
            answer = model.client().messages.create(**{**guard.request, "messages": history})
            history += [{"role": "assistant", "content": answer.content}]
            history += [{"role": "user", "content": guard.step(answer).results}]
    assert "no more tools" in json.dumps(model.requests[-1]["messages"])


@pytest.mark.parametrize(
    "others", [[text("Top hit:")], [text("Top hit:"), image()], [text("Top hit:"), TOOL_REFERENCE]]
)
def test_63_a_tool_may_mix_its_own_words_with_search_results(others):
    sent = json.dumps(Driver()([GIVE, "."], giving([*others, SEARCH_RESULT])).messages)
    assert "Top hit:" in sent
    assert "Within 30 days." in sent


@pytest.mark.parametrize("stop_reason", ["tool_use", "max_tokens", "refusal"])
def test_a_toolset_members_result_names_its_toolset(surface, stop_reason):
    member = {**call("screenshot"), "toolset_name": "browser"}
    outcome = surface([reply(member, LOOKUP, stop_reason=stop_reason), "."], Shop().tools)
    assert [result.get("toolset_name") for result in results(outcome.messages)] == ["browser", None]


def test_a_toolset_call_left_open_is_closed_under_its_name(surface):
    member = {**call("screenshot", id="toolu_1"), "toolset_name": "browser"}
    outcome = surface(["."], messages=[*TASK, {"role": "assistant", "content": [member]}])
    assert results(outcome.messages)[0]["toolset_name"] == "browser"


@pytest.mark.parametrize(
    ("block", "why"),
    [
        (image(1280, 9500), "9500 pixels"),
        (image(8001, 10, "jpeg"), "8001 pixels"),
        (image(10, 8001, "gif"), "8001 pixels"),
        (image(8001, 10, "webp"), "8001 pixels"),
        (image(format="bmp"), "image/bmp"),
        (document(media_type="application/zip"), "application/zip"),
        ({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}, "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_64_an_attachment_that_the_api_refuses_becomes_a_note(surface, block, why):
    outcome = surface([GIVE, "Done."], giving([text("The page:"), block, image(8000, 8000)]))
    words, note, fitting = said(outcome)[0]
    assert (outcome.text, words, fitting) == ("Done.", text("The page:"), image(8000, 8000))
    assert why in note["text"]


@pytest.mark.parametrize("declared", ["image/png", "image/jpg", "application/octet-stream"])
def test_64_a_mislabelled_image_gets_its_true_type(declared):
    assert said(Driver()([GIVE, "."], giving([image(format="jpeg", media_type=declared)]))) == [[image(format="jpeg")]]


def test_64_a_21st_image_must_be_small_counting_the_users_and_earlier_runs(surface):
    tools = giving([image()] * 19, [image(2001, 10), image(2000, 2000)])
    first = surface([GIVE, "."], tools, messages=[{"role": "user", "content": [image()]}])
    note, small = said(surface([GIVE, "."], tools, messages=MORE, previous=first.state))[1]
    assert "2001 pixels" in note["text"]
    assert small == image(2000, 2000)


def test_64_a_20th_image_may_be_large():
    assert said(Driver()([GIVE, "."], giving([*[image()] * 19, image(2001, 10)])))[0][-1] == image(2001, 10)


@pytest.mark.parametrize("script", [[GIVE, GIVE, "."], [[GIVE, call("give")], "."]], ids=["two turns", "one turn"])
def test_64_two_documents_of_17_mib(script):
    large = document(17 * 2**20)
    first, second = said(Driver()(script, giving([large], [large, document()]), READS))
    assert kinds(first + second).count("document") == 2
    assert "with the documents before it" in next(each["text"] for each in first + second if each["type"] == "text")
