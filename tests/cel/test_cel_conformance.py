"""The specification's own cases (google/cel-spec, Apache-2.0), through the public API."""

import json

from policyloop import cel

MICROSECONDS = "times are Python's own, which count microseconds and not nanoseconds"
KNOWN_FAILURES = {
    "timestamps/timestamp_conversions/toString_timestamp_nanos": MICROSECONDS,
    "timestamps/timestamp_arithmetic/add_time_to_duration_nanos_negative": MICROSECONDS,
    "timestamps/timestamp_arithmetic/add_time_to_duration_nanos_positive": MICROSECONDS,
    "timestamps/timestamp_range/add_duration_nanos_over": MICROSECONDS,
    "timestamps/timestamp_range/add_duration_nanos_under": MICROSECONDS,
}


def decode(tagged):
    ((tag, value),) = tagged.items()
    if tag == "list":
        return [decode(element) for element in value]
    if tag == "map":
        return {decode(key): decode(element) for key, element in value}
    return {"int": int, "uint": int, "double": float, "bytes": bytes.fromhex}.get(tag, lambda same: same)(value)


def spell(value):
    """Text that differs wherever type or value does, and in which NaN equals itself."""
    if isinstance(value, bytearray):
        return repr(bytes(value))
    if isinstance(value, dict):
        return str(sorted((spell(key), spell(element)) for key, element in value.items()))
    return str([spell(element) for element in value]) if isinstance(value, list) else repr(value)


def passes(case):
    bindings = {name: decode(value) for name, value in case["bindings"].items()}
    try:
        value = cel.compile(case["expr"]).evaluate(bindings)
    except cel.CelError:
        return "error" in case["expect"]
    if "error" in case["expect"]:
        return False
    # A uint comes back as a Python int, so the expression itself is asked for its type.
    is_uint = cel.compile(f"type({case['expr']}\n) == uint").evaluate(bindings)
    return spell(value) == spell(decode(case["expect"])) and is_uint == ("uint" in case["expect"])


def test_only_the_listed_cases_fail(shared_data):
    lines = (shared_data / "cel-conformance.jsonl").read_text(encoding="utf-8").split("\n")
    cases = [json.loads(line) for line in lines if line]
    assert len(cases) == 1198
    assert {case["id"] for case in cases if not passes(case)} == set(KNOWN_FAILURES)
