"""Real Claude traffic, served to the engine through the SDK."""

import json

import anthropic
import httpx2
import pytest
from jsonschema import Draft202012Validator as Validator

from policyloop import Tool, ToolError
from policyloop.checks.content import of_type
from policyloop.testing import ScriptedModel, raw, reply
from tests.support.runs import Driver, engine_for


def lines(path):
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def as_the_sdk_reads_it(exchange):
    """An independent reading of a reply's blocks."""
    if isinstance(exchange["response"], dict):
        return exchange["response"]["content"]
    response = httpx2.Response(200, headers={"content-type": "text/event-stream"}, text=exchange["response"])
    http = httpx2.Client(transport=httpx2.MockTransport(lambda request: response))
    with anthropic.Anthropic(api_key="x", http_client=http).beta.messages.stream(
        model="m", max_tokens=1, messages=[]
    ) as stream:
        return [block.to_dict(mode="json", warnings=False) for block in stream.get_final_message().content]


def without_nulls(blocks):
    blocks = [block for block in blocks if block.get("text") != " "]  # one reply has these; the API refuses them back
    return [{key: value for key, value in block.items() if value is not None} for block in blocks]


def conversations(exchanges):
    """A recording's exchanges, split where a run ends."""
    run = []
    for exchange in exchanges:
        run.append(exchange)
        response = exchange["response"]
        if not any(
            f'"stop_reason":"{reason}"' in json.dumps(response).replace("\\", "").replace(" ", "")
            for reason in ("tool_use", "pause_turn")
        ):
            yield run
            run = []
    if run:
        yield run


def recorded_tools(exchanges, received):
    def recorder(name):
        return lambda **input: received.append((name, input)) or "recorded"

    definitions = {tool["name"]: tool for each in exchanges for tool in each["request"].get("tools", ())}
    ours = {name for name, tool in definitions.items() if "input_schema" in tool or name == "memory"}
    return [Tool(recorder(name), **tool) if name in ours else tool for name, tool in definitions.items()]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("is_async", [False, True])
def test_every_recording_runs(shared_data, is_async):
    served, invalid, engine = 0, 0, engine_for()
    for recording in lines(shared_data / "exchanges.jsonl"):
        for exchanges in conversations(recording["exchanges"]):
            received, run = [], Driver(is_async)
            request = {**exchanges[0]["request"], "tools": recorded_tools(exchanges, received)}
            script = [*(raw(each["response"], each["status"]) for each in exchanges), "The recording ends here."]
            model = ScriptedModel(script, summary=None)
            served += len(exchanges)
            if exchanges[0]["status"] != 200:
                with pytest.raises(anthropic.APIStatusError) as refusal:
                    run(model, engine=engine, **request)
                assert refusal.value.body == exchanges[0]["response"]
                continue
            outcome = run(model, engine=engine, **request)
            assert outcome.status == "completed", recording["id"]

            expected = [as_the_sdk_reads_it(exchange) for exchange in exchanges]
            replies = [
                each["content"] for each in outcome.messages[len(request["messages"]) :] if each["role"] == "assistant"
            ]
            for ours, theirs, exchange in zip(replies, expected, exchanges, strict=False):
                assert without_nulls(ours) == without_nulls(theirs), recording["id"]
                assert isinstance(exchange["response"], str) or ours == theirs
            assert len(replies) >= len(exchanges)
            if len(replies) == len(exchanges):
                assert outcome.text == "".join(block["text"] for block in of_type("text", expected[-1]))
            schemas = {
                tool.get("name"): tool.get("input_schema", {})
                for each in exchanges
                for tool in each["request"].get("tools", ())
            }
            asked = [(use["name"], use["input"]) for each in expected for use in of_type("tool_use", each)]
            assert received == [(name, input) for name, input in asked if Validator(schemas[name]).is_valid(input)]
            invalid += len(asked) - len(received)
            for sent in model.requests:
                assert sent["messages"] == outcome.messages[: len(sent["messages"])]
    assert (served, invalid) == (147, 1)  # Claude once gave `ticker` for `symbol`


def test_the_default_policy_stops_no_successful_run_and_refuses_none_of_its_calls(shared_data):
    engine, count = engine_for(), 0
    for transcript in lines(shared_data / "transcripts.jsonl"):
        if not transcript["succeeded"]:
            continue
        messages = transcript["messages"]
        answers = [result for message in messages for result in of_type("tool_result", message["content"])]

        def bash(answers=answers, **input):
            result = answers.pop(0)
            if result.get("is_error"):
                raise ToolError(result["content"])
            return result["content"]

        script = [reply(*message["content"]) for message in messages if message["role"] == "assistant"]
        outcome = Driver()([*script, "The transcript ends here."], [bash], engine=engine, messages=messages[:1])
        assert (outcome.status, answers) == ("completed", []), transcript["id"]
        asked = [use for message in messages for use in of_type("tool_use", message["content"])]
        assert outcome.usage.tool_calls == len(asked), transcript["id"]
        assert all(failure.attempts == 1 for failure in outcome.failed_calls), transcript["id"]
        count += 1
    assert count == 678
