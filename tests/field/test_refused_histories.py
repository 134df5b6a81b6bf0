"""Rows 64 to 68: a history that the API refuses is mended in the copy that is sent, and stays whole as it is stored."""

import json
import random

import anthropic
import httpx2
import pytest

from policyloop import Tool, events
from policyloop.testing import ScriptedModel, api_error, call, fallback, raw, reply, thinking
from tests.support.blocks import SEARCH_RESULT, TOOL_REFERENCE, document, image, text
from tests.support.runs import READS, TASK, Driver, Shop, engine_for, results, rule, said

CHARGE, LOOKUP = call("charge", {"amount": 5}), call("lookup", {"key": "a"})
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "a"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
MARK = {"cache_control": {"type": "ephemeral"}}
ASK = rule("tool_call", "ask")


def user(*blocks):
    return {"role": "user", "content": [text(each) if isinstance(each, str) else each for each in blocks]}


def assistant(*blocks):
    return {**user(*blocks), "role": "assistant"}


def log(number, size):
    return f"start {number} {'.' * size} end {number}"


def build(number: int, size: int = 8000):
    return log(number, size)


def builds(count, size=8000):
    return [call("build", {"number": number, "size": size}) for number in range(count)]


def mends(outcome):
    return [decision for decision in outcome.decisions if decision.rule == "model.mend"]


def stored(outcome):
    return json.loads(json.dumps(outcome.state))


def last_sent(driver):
    return json.dumps(driver.requests[-1]["messages"])


def refusing(script, is_refused, error):
    """A model that plays `script`, behind a gateway that answers some requests with `error`."""
    steps = iter(script)
    return ScriptedModel(lambda request: error if is_refused(json.dumps(request)) else next(steps))


def test_65_old_results_are_shed_and_the_user_gets_an_answer(surface):
    shop, model = Shop(), ScriptedModel([CHARGE, *builds(20), "It builds."], context_window=20_000)
    outcome = surface(model, [build, *shop.tools], refusals=None)
    assert (outcome.status, outcome.text, outcome.turns, shop.charges) == ("completed", "It builds.", 22, [5])
    assert said(outcome) == ["charged 5", *(log(number, 8000) for number in range(20))]
    sent = [result["content"] for result in results(model.requests[-1]["messages"])]
    assert sent[0] == "charged 5"
    assert sent[1].startswith("start 0") and "end 0" in sent[1] and len(sent[1]) < 600
    assert sent[-6:] == said(outcome)[-6:], "as little is shed as will do"
    assert 1 <= len(model.rejected) == len(mends(outcome)) <= 6, "and enough that not every turn is refused"
    assert mends(outcome)[0].action == "retry"
    assert "prompt is too long" in mends(outcome)[0].error
    assert mends(outcome)[0] in surface.events


def test_65_at_a_chats_next_message_and_the_one_after_starts_clean(surface):
    first = surface([*builds(10), "Built."], [build])
    model = ScriptedModel(["Second.", "Third.", "Fourth."], context_window=15_000)
    second = surface(model, [build], messages=[user("And?")], previous=stored(first), refusals=1)
    third = surface(model, [build], messages=[user("So?")], previous=stored(second), refusals=1)
    fourth = surface(model, [build], messages=[*third.messages, user("Hm?")], previous=stored(third), refusals=1)
    assert (second.text, third.text, fourth.text, mends(third)) == ("Second.", "Third.", "Fourth.", [])
    assert fourth.messages[: len(first.messages)] == first.messages
    accepted, later = model.requests[1]["messages"], model.requests[-1]["messages"]
    assert later[: len(accepted)] == accepted, "the mended copy is stable, so the cache holds"


def test_65_mends_are_not_applied_to_a_history_that_the_caller_has_edited():
    run = Driver()
    first = run(ScriptedModel([*builds(10), "Built."], context_window=15_000), [build], refusals=None)
    edited = [*TASK, *first.messages[-5:], user("And?")]
    run(["Yes."], [build], messages=edited, previous=first.state)
    assert run.requests[0]["messages"] == edited


def test_65_a_letter_resumes_with_its_mends_and_a_summary_is_mended_too(surface):
    policy = "budget.max_turns = 8"
    first = surface(ScriptedModel(builds(8), context_window=16_000), [build], policy, refusals=1)
    assert (first.status, first.text) == ("summarized", "Here is a summary of the work so far.")
    model = ScriptedModel(["Done."], context_window=16_000)
    assert surface.resume(stored(first), model, [build], policy, grant={"max_turns": 1}).text == "Done."


def test_65_shedding_under_thinking_keeps_the_run_going(surface):
    script = [[thinking(f"Step {number}."), step] for number, step in enumerate(builds(12))]
    outcome = surface(ScriptedModel([*script, "Done."], context_window=20_000), [build], refusals=None)
    assert outcome.text == "Done."
    assert json.dumps(outcome.messages).count("Step ") == 12
    assert "Step 0." in last_sent(surface), "thinking from before the first change is still good"


def test_65_one_result_larger_than_the_window_is_cut_to_fit(surface):
    model = ScriptedModel([LOOKUP, *builds(1, 90_000), "Done."], context_window=10_000)
    outcome = surface(model, [build, *Shop().tools], refusals=1)
    small, large = (result["content"] for result in results(model.requests[-1]["messages"]))
    assert (outcome.text, small) == ("Done.", "value of a")
    assert 15_000 < len(large) < 40_000


def test_65_a_long_talk_loses_its_oldest_exchanges_whole(surface):
    talk = [user("Pay."), assistant({**CHARGE, "id": "a"}), user({"type": "tool_result", "tool_use_id": "a"})]
    talk += [assistant("Paid.")]
    for number in range(30):
        talk += [user(f"Question {number}."), assistant(f"Answer {number}. {'word ' * 400}")]
    outcome = surface(ScriptedModel(["Yes."], context_window=10_000), messages=[*talk, user("Last?")], refusals=1)
    note, question = surface.requests[-1]["messages"][0]["content"]
    assert outcome.messages[: len(talk)] == talk
    assert "charge (1)" in note["text"] and "'Pay.'" in note["text"]
    assert question["text"].replace("Question", "Answer") in surface.requests[-1]["messages"][1]["content"][0]["text"]
    assert "Question 0." not in last_sent(surface) and "Answer 20." in last_sent(surface)


def test_65_long_inputs_go_with_their_turns_and_the_task_stays(surface):
    script = [call("lookup", {"key": f"{number} {'x' * 8000}"}) for number in range(12)]
    tool = Tool(lambda key: "ok", "lookup")
    outcome = surface(ScriptedModel([*script, "Done."], context_window=12_000), [tool], READS, refusals=None)
    assert outcome.text == "Done."
    assert surface.requests[-1]["messages"][0]["content"][1:] == [text("Do the task.")]


@pytest.mark.parametrize(
    "error",
    [
        raw({"message": "Input is too long for requested model."}, 400),
        api_error(400, message="input length and `max_tokens` exceed context limit: 21000 + 1024 > 16000"),
        api_error(400, message="litellm.ContextWindowExceededError: context_length_exceeded"),
        api_error(400, message="the request exceeds the available context size, try increasing it"),
        api_error(400, message="This endpoint's maximum context length is 16000 tokens."),
        api_error(400, message="too many total text bytes: 80000 > 60000"),
        api_error(422, message="Payload too large"),
        raw("<html><h1>413 Request Entity Too Large</h1></html>", 413),
    ],
)
def test_65_other_servers_words_for_too_long(error):
    run = Driver()
    outcome = run(refusing([*builds(10), "Done."], lambda body: len(body) > 60_000, error), [build])
    assert outcome.text == "Done."
    assert log(9, 8000) in last_sent(run)


def test_65_a_reply_that_runs_out_of_window_is_asked_for_again(surface):
    shop, answer = Shop(), ["word " * 4000, CHARGE]
    model = ScriptedModel([*builds(8), answer, answer, "Paid."], context_window=20_000)
    outcome = surface(model, [build, *shop.tools])
    assert (outcome.text, outcome.turns, shop.charges, len(mends(outcome))) == ("Paid.", 10, [5], 1)
    assert outcome.usage.output_tokens > 10_000, "the discarded reply is paid for"
    assert (events.StreamReset() in surface.events) == surface.stream


def test_65_but_not_if_a_server_tool_ran_in_it(surface):
    cut = reply(SEARCH, FOUND, "So", stop_reason="model_context_window_exceeded")
    outcome = surface([*builds(8), cut], [build])
    assert (outcome.status, outcome.text, mends(outcome)) == ("truncated", "So", [])


def test_65_a_prompt_that_cannot_fit_is_a_mistake_of_set_up(surface):
    first = surface([*builds(3), "Built."], [build])
    model = ScriptedModel(["Yes."], context_window=10_000)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        surface(model, [build], messages=[user("x" * 50_000)], previous=first.state)
    assert len(model.requests) == 1
    assert surface(model, [build], messages=[user("Shorter.")], previous=first.state, refusals=1).text == "Yes."


@pytest.mark.parametrize(("policy", "bound"), [("", 8), ("model.max_mends = 2", 2), ("model.max_mends = 0", 0)])
def test_mending_is_bounded(surface, policy, bound):
    error = api_error(400, message="Input is too long.")
    outcome = surface([*builds(30, 40_000), *[error] * 20], [build], policy)
    assert (outcome.rule, len(mends(outcome))) == ("model.request_failed", bound)
    assert len(surface.requests) == 31 + bound
    assert said(outcome)[0] == log(0, 40_000)


@pytest.mark.parametrize(
    "error",
    [
        api_error(400, message="Your credit balance is too low to access the Anthropic API."),
        api_error(400, message="`max_tokens` must be greater than `thinking.budget_tokens`."),
        api_error(400, message="tools.0.custom.input_schema.properties.image: JSON schema is invalid."),
        api_error(403, message="The request signature does not match."),
    ],
)
def test_a_refusal_that_is_not_about_the_history_mends_nothing(error):
    run = Driver()
    outcome = run([[thinking("Hm."), *builds(1)], error], [build], messages=[user("See.", image())])
    assert (outcome.rule, len(run.requests)) == ("model.request_failed", 2)


@pytest.mark.parametrize("change", [{"system": "Be kind."}, {"tools": [Tool(Shop().lookup, description="Reworded.")]}])
def test_66_a_chat_goes_on_after_a_deploy(surface, change):
    before = {"system": "Be brief.", "tools": [Tool(Shop().lookup)]}
    first = surface([[thinking("Old."), "", thinking("Older."), LOOKUP], [thinking("Old."), "Found."]], **before)
    after, script = before | change, [[thinking("New."), LOOKUP], "Again."]
    second = surface(script, **after, messages=[user("Again.")], previous=stored(first), refusals=1)
    third = surface(["Yes."], **after, messages=[user("Sure?")], previous=stored(second))
    assert (second.text, third.text) == ("Again.", "Yes.")
    assert third.messages[: len(first.messages)] == first.messages
    assert "Old" not in last_sent(surface) and "New." in last_sent(surface)


def test_66_a_waiting_approval_goes_on_after_a_deploy(surface):
    shop, engine = Shop(), engine_for(ASK)
    paused = surface([[thinking("Hm."), CHARGE]], shop.tools, engine=engine)
    reworded, approvals = [Tool(shop.charge, description="Reworded.")], {paused.pending[0].id: True}
    outcome = surface.resume(stored(paused), ["Paid."], reworded, engine=engine, approvals=approvals, refusals=1)
    assert (outcome.text, shop.charges) == ("Paid.", [5])
    assert surface.requests[-1]["tools"][0]["description"] == "Reworded."
    assert outcome.messages[1]["content"][0]["thinking"] == "Hm."


def test_66_a_reference_to_a_tool_that_a_deploy_removed():
    error = api_error(400, message="Tool reference 'lookup' not found in available tools")
    model = refusing([call("find"), "Done."], lambda body: '"tool_name"' in body, error)
    assert Driver()(model, [Tool(lambda: [TOOL_REFERENCE], "find")]).text == "Done."


def test_62_a_server_that_refuses_blank_blocks_among_thinking(surface):
    error = api_error(400, message="messages: text content blocks must contain non-whitespace text")
    model = refusing([[thinking("a"), "", thinking("b"), LOOKUP], "Done."], lambda body: '"text": " "' in body, error)
    assert surface(model, Shop().tools, refusals=1).text == "Done."


def test_68_a_gateway_that_refuses_the_top_level_mark(surface):
    shop, model = Shop(), ScriptedModel([CHARGE, LOOKUP, "Done.", "Yes."], top_level_cache=False)
    first = surface(model, shop.tools, refusals=1)
    second = surface(model, shop.tools, messages=[user("Sure?")], previous=stored(first), refusals=1)
    assert (first.text, second.text, shop.charges) == ("Done.", "Yes.", [5])
    assert model.requests[-1]["messages"][-1]["content"] == [text("Sure?") | MARK], "it still caches"
    assert last_sent(surface).count("cache_control") == 1
    assert "cache_control" not in json.dumps(second.messages)


def test_68_a_gateway_that_refuses_every_mark(surface):
    error = raw({"message": "Malformed input request: extraneous key [cachePoint] is not permitted"}, 400)
    outcome = surface(refusing([*builds(4), "Done."], lambda body: "cache_control" in body, error), [build])
    assert (outcome.text, len(mends(outcome))) == ("Done.", 2)


def test_68_a_callers_marks_that_pile_up_in_a_chat():
    run, model, state = Driver(), ScriptedModel(["Yes."] * 6), None
    for number in range(6):
        state = run(model, messages=[user(text(f"{number}?") | MARK)], previous=state, refusals=None).state
    assert (len(model.rejected), last_sent(run).count("cache_control")) == (1, 2)


def shots(*batches):
    remaining = iter(batches)
    return [call("shoot", {"n": n}) for n in range(len(batches))], [Tool(lambda n: next(remaining), "shoot")]


@pytest.mark.parametrize(
    "old",
    [[image(2500, 10), *[image()] * 19], [image()] * 100],
    ids=["a large one among more than 20", "more than 100"],
)
def test_64_old_images_make_way_for_a_new_one(surface, old):
    script, tools = shots(old, [image(77, 77)])
    outcome = surface([*script, "Seen."], tools, refusals=1)
    before, new = (result["content"] for result in results(surface.requests[-1]["messages"]))
    assert (outcome.text, new, said(outcome)[0]) == ("Seen.", [image(77, 77)], old)
    assert (before[0]["type"], before[-1]["type"]) == ("text", "image")


def test_64_a_gateways_size_limit_costs_the_oldest_images(surface):
    script, tools = shots(*[[image(n + 1, size=30_000)] for n in range(6)])
    outcome = surface(ScriptedModel([*script, "Seen."], max_request_bytes=150_000), tools, refusals=None)
    assert outcome.text == "Seen."
    assert results(surface.requests[-1]["messages"])[-1]["content"] == [image(6, size=30_000)]


def test_64_a_users_own_attachments(surface):
    first = surface(["I see one."], messages=[user("See.", image(10, 9500), image())], refusals=1)
    _, note, kept = surface.requests[-1]["messages"][0]["content"]
    assert (note["type"], kept, first.messages[0]["content"][1]) == ("text", image(), image(10, 9500))
    photos = [image(4000, 3000 + n) for n in range(20)]
    surface(["Seen."], messages=[user(*photos)], previous=stored(first), refusals=1)
    assert surface.requests[-1]["messages"][-1]["content"][-1]["source"] == photos[-1]["source"]


def test_64_a_users_second_large_document_displaces_the_first():
    run, large = Driver(), document(17 * 2**20)
    run(["Read."], messages=[user(large), assistant("Read."), user(large)], refusals=1)
    assert [message["content"][0]["type"] for message in run.requests[-1]["messages"]] == ["text", "text", "document"]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (image(13), "Could not process image"),
        (document(130), "Could not process PDF"),
        (document(130), "messages.4.content.0.pdf.source.base64.data: A maximum of 100 PDF pages may be provided."),
        (image(13), "messages.4.content.0: a rule that nobody has heard of"),
    ],
    ids=["image", "pdf", "pages", "unfamiliar"],
)
def test_64_what_only_the_api_can_tell_is_bad(surface, bad, message):
    script, tools = shots([image(), document()], [bad])
    model = refusing([*script, "Done."], lambda body: json.dumps(bad) in body, api_error(400, message=message))
    outcome = surface(model, tools)
    assert (outcome.text, len(mends(outcome))) == ("Done.", 1)
    assert results(model.requests[-1]["messages"])[0]["content"] == [image(), document()]


def test_server_results_that_the_api_no_longer_takes_leave_a_trace_of_their_calls(surface):
    talk = []
    for number in range(12):
        id = f"srvtoolu_{number}"
        talk += [user("Search."), assistant({**SEARCH, "id": id}, {**FOUND, "tool_use_id": id}, "Found.")]

    def answer(request):
        stale = [index for index, each in enumerate(request["messages"]) if FOUND["type"] in json.dumps(each)]
        return (
            api_error(400, message=f"messages.{stale[0]}.content.1: Invalid `encrypted_content`") if stale else "Yes."
        )

    assert surface(ScriptedModel(answer), messages=[*talk, user("So?")]).text == "Yes."
    assert last_sent(surface).count("web_search was called") == 12


USE = {**CHARGE, "id": "toolu_1"}
PAID = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "charged 5"}
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "EqQBCg"}
BROKEN = {
    "text before a result": [assistant(USE), user("Note.", PAID)],
    "text in a message before a result": [assistant(USE), user("Note."), user(PAID)],
    "a doubled result": [assistant(USE), user(PAID, PAID)],
    "an orphan": [assistant("So."), user({**PAID, "tool_use_id": "gone"}), assistant(USE), user(PAID)],
    "a repeated id": [assistant(USE), user(PAID), assistant(USE), user(PAID)],
    "an empty message": [assistant(), user(" "), assistant(""), user("", "Pay."), assistant(USE), user(PAID)],
    "thinking last": [assistant("So.", THOUGHT), user("Pay."), assistant(USE), user(PAID)],
    "a call that ran before a fallback": [assistant(THOUGHT, USE, fallback(), "So."), user(PAID)],
    "no toolset": [assistant({**USE, "toolset_name": "browser"}), user(PAID)],
    "an image in an error": [assistant(USE), user({**PAID, "is_error": True, "content": [text("charged 5"), image()]})],
    "a hint among search results": [assistant(USE), user({**PAID, "content": [SEARCH_RESULT, text("charged 5")]})],
    "a hint beside a reference": [assistant(USE), user({**PAID, "content": [TOOL_REFERENCE, text("charged 5")]})],
    "a mislabelled image": [assistant(USE), user(PAID, image(format="gif", media_type="image/png"))],
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_callers_own_broken_history_is_corrected_and_still_shows_the_payment(name):
    run, history = Driver(), [*TASK, *BROKEN[name]]
    outcome = run(["Done."], messages=history, refusals=1)
    assert (outcome.text, outcome.messages[:-1]) == ("Done.", history)
    assert "charged 5" in last_sent(run)


@pytest.mark.parametrize("prompt", [user(""), user(), user({"type": "txt", "txt": "Hi."})])
def test_a_malformed_prompt_is_still_a_mistake_of_set_up(surface, prompt):
    error = {"error": {"type": "invalid_request_error", "message": "messages.0.content.0.type: Field required"}}
    model = ScriptedModel([])
    model.handler = lambda request: httpx2.Response(400, json=error)
    with pytest.raises(anthropic.BadRequestError, match="Field required"):
        surface(model, messages=[prompt])
    assert not [event for event in surface.events if getattr(event, "rule", "") == "model.mend"]


def random_result(dice):
    blocks = [text("Words."), SEARCH_RESULT, TOOL_REFERENCE, document(), image(format="bmp")]
    blocks += [image(dice.choice([10, 2500, 9000]), size=dice.choice([100, 20_000]))]
    return dice.choice(
        ["x" * dice.choice([10, 5000, 60_000]), dice.sample(blocks, dice.randrange(1, 4)), [image()] * 7]
    )


def random_reply(dice, number):
    blocks = [
        dice.choice([thinking("Hm."), "", " ", "word " * dice.choice([1, 900])]) for _ in range(dice.randrange(4))
    ]
    if dice.random() < 0.15:
        blocks += [call("work", {"n": -1}), fallback(), thinking("So.")]
    if dice.random() < 0.15:
        blocks += [{**SEARCH, "id": f"srvtoolu_{number}"}, {**FOUND, "tool_use_id": f"srvtoolu_{number}"}]
    if dice.random() < 0.7:
        return [*blocks, *(call("work", {"n": number * 10 + n}) for n in range(dice.choice([1, 1, 3])))]
    return reply(*blocks, stop_reason="max_tokens") if dice.random() < 0.3 else [*blocks, "Done."]


@pytest.mark.parametrize("seed", range(12))
def test_a_random_chat_always_goes_on(seed):
    dice, run, ran = random.Random(seed), Driver(), []
    limits = {"context_window": dice.choice([15_000, 60_000]), "max_request_bytes": dice.choice([80_000, 10**6])}
    model = ScriptedModel(lambda _: random_reply(dice, len(model.requests)), top_level_cache=seed % 2, **limits)
    tool = Tool(lambda n: ran.append(n) or random_result(dice), "work")
    policy, state = "hints.careful = 'Be careful.'\n" + rule("turn", "warn", "run.turn % 3 == 0", hint="careful"), None
    for number in range(12):
        system, known = f"Version {number // 3}.", state["messages"] if state else []
        outcome = run(
            model, [tool], policy, system=system, messages=[user(f"{number}?")], previous=state, refusals=None
        )
        assert outcome.status in ("completed", "truncated"), outcome.reason
        assert outcome.messages[: len(known)] == known
        assert f"{number}?" in last_sent(run)
        assert not any("break the API's rules" in mend.reason for mend in mends(outcome)), "none entered the history"
        state = stored(outcome)
    assert -1 not in ran and len(set(ran)) == len(ran)
