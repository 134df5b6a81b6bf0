import pickle
import tomllib
from contextlib import suppress
from datetime import timedelta
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from policyloop.cel import CelError
from policyloop.policy import PolicyError, globs, load, loads
from policyloop.policy.variables import CallFacts, ResultFacts, RunFacts
from tests.support.policies import EVERY_KEY, rule

quick = settings(max_examples=200, deadline=None, derandomize=True, database=None)


def policy(text=""):
    return loads("version = 1\n" + text)


def write(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.toml").write_text("version = 1\n" + text)
    return folder / f"{name}.toml"


def errors(action, *arguments):
    with pytest.raises(PolicyError) as caught:
        action(*arguments)
    return [finding.name for finding in caught.value.findings]


def names(items):
    return [getattr(item, "id", None) or item.name for item in items]


def test_every_key_reaches_the_policy():
    loaded = loads(EVERY_KEY)
    budget, tool = loaded.budget, loaded.tool("lookup_order")
    assert (budget.max_turns, budget.max_duration, budget.max_cost_usd, budget.max_depth) == (12, 90.0, 0.5, 3)
    assert (budget.on_exhausted, budget.dlq, loaded.uses_cost) == ("trip", "ops", True)
    assert (names(loaded.model.retry), loaded.model.cache) == (["transient"], False)
    assert (loaded.recovery.lease, loaded.mcp.trust_annotations, loaded.redact) == (10.0, True, (r"acct-\d+",))
    assert loaded.prices == {"my-model": {"input_mtok": 3.0, "output_mtok": 15.0}}
    assert loaded.targets == {"ops": "${OPS_URL}"}
    assert (tool.effect, tool.timeout, tool.max_calls, tool.strict, tool.polling) == ("read", 5.0, 10, True, False)
    assert (tool.retry[1].name, tool.retry[1].initial_backoff, tool.retry[1].max_backoff) == ("locked", 0.05, 30.0)
    assert (tool.fingerprint.ignore, tool.breaker.failures, tool.breaker.cooldown) == (("meta.trace",), 5, 30.0)
    assert tool.breaker.key.evaluate({"context": {"tenant": "acme"}}) == "acme"
    assert names(tool.error_rules) == ["legacy-id"]
    assert loaded.tool("other").error_rules == ()


def test_a_tool_is_an_unretried_write_until_told_otherwise():
    tool = load("builtin:default").tool("charge")
    assert (tool.effect, tool.retry, tool.timeout, tool.on_unknown, tool.breaker) == ("write", (), 600, "refuse", None)


def test_a_policy_with_no_version_is_of_version_1():
    assert loads("budget.max_turns = 3").revision == policy("budget.max_turns = 3").revision
    assert errors(loads, "# cut short") == ["missing-key"]


def test_numbers_and_durations_as_people_write_them():
    budget = policy('budget = { max_total_tokens = 4e5, max_cost_usd = 2, max_duration = "1h 30 m" }').budget
    assert repr((budget.max_total_tokens, budget.max_cost_usd, budget.max_duration)) == "(400000, 2.0, 5400.0)"
    for wrong in ("2.5", "inf", "nan", "1e30", "true"):
        assert errors(policy, f"budget.max_turns = {wrong}") == ["bad-value"]


@pytest.mark.parametrize(("key", "wait", "seconds"), [("initial_backoff", "1m", 60), ("max_backoff", "100ms", 0.1)])
def test_an_inherited_backoff_gives_way(key, wait, seconds):
    retry = policy(f'retry.own = {{ when = "true", {key} = "{wait}" }}').retry["own"]
    assert (retry.initial_backoff, retry.max_backoff) == (seconds, seconds)


def test_a_tie_with_a_built_in_glob_goes_to_the_policy():
    loaded = policy('extends = "builtin:coding"\ntools."get_*".fingerprint.only = ["id"]')
    assert loaded.tool("get_bash").fingerprint.only == ("id",)


def test_failed_when_serves_objects_and_arrays():
    test = policy("tools.a.failed_when = 'has(result.json.error) && result.json.error != null'").tool("a").failed_when
    results = ['{"error": "no"}', '{"error": null}', '[{"error": "no"}]', "[]", "null", "prose"]
    assert [test.evaluate({"result": ResultFacts(text)}) for text in results] == [True] + [False] * 5


def test_a_trusted_effect_yields_to_the_policy():
    assert names(policy("mcp.trust_annotations = true").tool("get", claimed="read").retry) == [
        "transient",
        "rate_limited",
    ]
    assert (
        policy('mcp.trust_annotations = true\n[tools."*"]\neffect = "write"').tool("get", claimed="read").effect
        == "write"
    )


def test_the_most_specific_pattern_wins_field_by_field():
    tool = policy("""
        tools.get_order = { timeout = "1s", fingerprint.only = ["id"], breaker.failures = 1 }
        tools."get_order*" = { timeout = "2s", max_calls = 2 }
        tools."g*" = { max_calls = 3, effect = "read", fingerprint = { ignore = ["t"], result = "result.text" } }
        tools."*".breaker = { failures = 9, cooldown = "1m" }
    """).tool("get_order")
    assert (tool.timeout, tool.max_calls, tool.effect) == (1, 2, "read")
    assert (tool.fingerprint.only, tool.fingerprint.ignore) == (("id",), ())
    assert (tool.fingerprint.result.source, tool.breaker.failures, tool.breaker.cooldown) == ("result.text", 1, 60)
    assert [str(tool.settings[name].place) for name in ("timeout", "max_calls")] == ["<policy>:3", "<policy>:4"]
    assert tool.settings["on_unknown"].place.file == "builtin:default"


def test_an_mcp_name_may_be_written_with_its_dots():
    loaded = policy('tools."orders.get".effect = "read"\n' + rule("a") + 'tools = ["admin/*"]')
    assert loaded.tool("orders_get").effect == "read"
    assert [names(loaded.tool(name).call_rules) for name in ("admin_drop", "administer")] == [["a"], []]


def test_the_budget_knows_which_limits_were_chosen():
    assert policy().own_budget == set()
    assert policy('extends = "builtin:strict"\nbudget.max_duration = "1h"').own_budget == {"max_duration"}


def test_files_merge_left_to_right_with_each_ancestor_once(tmp_path):
    loaded = load(
        write(
            tmp_path,
            base="budget = { max_turns = 1, max_tool_calls = 1 }\nparams.caps = { a = 1, b = 1 }\n" + rule("base"),
            left='extends = "base.toml"\nbudget.max_turns = 2\ntools.t.retry = ["transient"]\n' + rule("left"),
            right='extends = "./base.toml"\ntools.t.retry = ["rate_limited"]\n' + rule("right"),
            own='extends = ["left.toml", "right.toml"]\nparams.caps.b = 2\n' + rule("one") + rule("two"),
        )
    )
    assert [Path(file).stem for file in loaded.files] == ["builtin:default", "base", "left", "right", "own"]
    assert (loaded.name, loaded.budget.max_turns, loaded.budget.max_tool_calls) == ("own", 2, 1)
    assert (loaded.params["caps"], names(loaded.tool("t").retry)) == ({"a": 1, "b": 2}, ["rate_limited"])
    assert names(loaded.tool("t").call_rules) == ["one", "two", "right", "left", "base"]


def test_an_inherited_stop_is_tried_before_an_own_hint():
    loaded = policy('extends = "builtin:strict"\n' + rule("a", action="ask") + rule("b", action="feedback"))
    assert names(loaded.tool("t").call_rules) == ["failed-call-repeated", "b", "a"]


def test_disable_drops_only_what_the_file_inherits(tmp_path):
    drop = 'disable = ["repeated-failure"]\n'
    path = write(tmp_path, a=drop + rule("repeated-failure"), b=drop, own='extends = ["a.toml", "b.toml"]')
    (kept,) = (found for found in load(path).rules if found.id == "repeated-failure")
    assert (kept.place.file, kept.place.line) == (str(tmp_path / "a.toml"), 3)


def test_the_revision_follows_content_alone(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    first = load(write(tmp_path, base="budget.max_turns = 2", own='extends = "base.toml"'))
    moved = write(tmp_path / "elsewhere", base="# note\n\n[budget]\nmax_turns = 2", own='extends = "base.toml"')
    assert load(moved).revision == first.revision
    assert load(write(tmp_path, base="budget.max_turns = 3", own='extends = "base.toml"')).revision != first.revision
    (tmp_path / "saved.toml").write_bytes(EVERY_KEY.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load(tmp_path / "saved.toml").revision == loads(EVERY_KEY).revision


@pytest.mark.parametrize(
    ("text", "uses"),
    [("", False), (rule("a", when="run.cost_usd > 1.0"), True), ('hints.summary = "{{ run.cost_usd }}"', True)],
)
def test_uses_cost(text, uses):
    assert policy(text).uses_cost is uses


@pytest.mark.parametrize(
    ("content", "name", "says"),
    [
        (b"#" * 3_000_000, "too-large", "2 MiB"),
        (b"a = " + b"[" * 500_000, "too-deep", "32 levels"),
        (b"a." * 500_000 + b"a = 1", "too-deep", "32 levels"),
        (b'a = "' + b'\\"' * 500_000, "toml-syntax", "unterminated"),
        (b"a = " + b"9" * 9000, "toml-syntax", "limit"),
        ("version = 1".encode("utf-16"), "unreadable-file", "UTF-8"),
    ],
    ids=range(6),
)
def test_a_file_past_a_limit_is_refused_with_the_cause(tmp_path, content, name, says):
    (tmp_path / "p.toml").write_bytes(content)
    with pytest.raises(PolicyError, match=f"(?s){name}.*{says}") as caught:
        load(tmp_path / "p.toml")
    assert len(str(caught.value)) < 1000


def test_a_chain_of_files_has_a_limit(tmp_path):
    path = write(tmp_path, f0="", **{f"f{n}": f'extends = "f{n - 1}.toml"' for n in range(1, 400)})
    assert errors(load, path) == ["too-large"]


def test_what_is_not_a_policy(tmp_path):
    for path in (tmp_path, tmp_path / "absent.toml", "builtin:nope"):
        assert errors(load, path) == ["unreadable-file"]


def test_an_error_shows_no_password_or_control_character_and_can_be_pickled():
    with pytest.raises(PolicyError) as caught:
        policy('"\\u001b[2J" = 1\ndlq.a.uri = "amqp://u:hunter2@host"')
    shown = str(pickle.loads(pickle.dumps(caught.value)))
    assert "<policy>:3:7" in shown
    assert "hunter2" not in shown
    assert "\x1b" not in shown
    assert (str(PolicyError("plain")), PolicyError("plain").findings) == ("plain", ())


def slots(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


@pytest.mark.parametrize("wrong", [None, "", "x{{", -1, 1.5, True, [], [[]], [{}], {}, {"x": {}}], ids=repr)
def test_any_value_anywhere_gives_a_usable_policy_or_a_policy_error(wrong):
    for index in range(len(list(slots(tomllib.loads(EVERY_KEY))))):
        data = tomllib.loads(EVERY_KEY)
        holder, key = list(slots(data))[index]
        if wrong is None:
            del holder[key]
        else:
            holder[key] = wrong
        with suppress(PolicyError):
            assert loads(tomli_w.dumps(data)).tool("lookup_order").timeout > 0


patterns = st.lists(st.sampled_from(["a", "b", "*", "?", "[ab]", "[!a]"]), min_size=1, max_size=4).map("".join)


@quick
@given(patterns, patterns, st.lists(st.text("abc", max_size=5), min_size=20, max_size=20))
def test_globs_agree_with_fnmatch(first, second, candidates):
    shared = globs.overlap(first, second)
    if shared is None:
        assert not any(fnmatchcase(name, first) and fnmatchcase(name, second) for name in candidates)
    else:
        assert fnmatchcase(shared, first) and fnmatchcase(shared, second)
    if globs.covers(first, second):
        assert all(fnmatchcase(name, first) for name in candidates if fnmatchcase(name, second))


class TestContext:
    declared = policy('[context]\ntier = "free"\nrate = 0.5\ntenant = { type = "string" }\nseats = 1')

    def test_defaults_are_filled_and_other_keys_pass(self):
        given = {"tenant": "acme", "rate": 1, "trace": None, "tenant_id": 7}
        checked = self.declared.check_context(given)
        assert checked == {**given, "tier": "free", "seats": 1}
        assert type(checked["rate"]) is float

    @pytest.mark.parametrize(
        ("entry", "value", "when"),
        [
            ('{ type = "boolean" }', True, "context.x"),
            ('{ type = "integer" }', 3, "context.x % 2 == 1"),
            ('{ type = "float" }', 3, "context.x * 0.5 > 1"),
            ('{ type = "number" }', 2.5, "context.x > 1"),
            ('{ type = "array" }', ["a"], '"a" in context.x'),
            ('{ type = "object" }', {"a": 1}, "context.x.a == 1"),
            ("{ default = { a = 0 } }", {"a": 1}, "context.x.a == 1"),
        ],
    )
    def test_each_type(self, entry, value, when):
        loaded = policy(f"context.x = {entry}\n" + rule("a", when=when))
        assert loaded.tool("t").call_rules[0].when.evaluate({"context": loaded.check_context({"x": value})}) is True

    @pytest.mark.parametrize(
        ("given", "says"),
        [
            (None, "context.tenant is required"),
            ({"tenant": 7}, "context.tenant must be of type string, not int"),
            ({"tenant": "a", "seats": True}, "context.seats must be of type int, not bool"),
            ({"tenant": "a", "teir": "pro"}, "did you mean `tier`"),
            ({"tenant": "a", "Tier": "pro"}, "did you mean `tier`"),
            (["tenant"], "must be a mapping"),
        ],
    )
    def test_mistakes(self, given, says):
        with pytest.raises(PolicyError, match=says):
            self.declared.check_context(given)


class TestHints:
    def render(self, text, **input):
        hint = policy(f"hints.cut-off = '''{text}'''").hints["cut-off"]
        return hint.render({"call": CallFacts(input=input), "run": RunFacts(seconds=timedelta(minutes=1).seconds)})

    def test_values_are_text_and_never_expanded(self):
        rendered = self.render("{{call.input.a}}|{{ call.input.b }}|{{ run.elapsed }}", a="{{ 1 + 1 }}", b=[True, "é"])
        assert rendered == '{{ 1 + 1 }}|[true, "é"]|60s'

    def test_braces_within_a_placeholder(self):
        assert self.render('{{ "{{" }} {{ "}}" }} {{ {"a": {"b": 1}}.a.b }} {"c": {}}') == '{{ }} 1 {"c": {}}'

    def test_a_long_value_is_cut(self):
        assert self.render("<{{ call.input.a }}>", a="x" * 5000) == f"<{'x' * 999}…>"

    def test_a_missing_field_raises(self):
        with pytest.raises(CelError):
            self.render("{{ call.input.a }}")


@pytest.mark.parametrize("key", ["redact", "labels"])
@pytest.mark.parametrize(
    ("base", "own", "expected"),
    [
        ({}, {"*": ["card"], "get_*": ["ssn", "card"], "get_all": ["email"]}, {"card", "ssn", "email"}),
        ({}, {"get_*": ["card"], "*_all": ["email"], "other": ["ssn"]}, {"card", "email"}),
        ({"*": ["card"]}, {"*": ["email"]}, {"card", "email"}),
        ({"get_all": ["card"]}, {"*": ["email"]}, {"card", "email"}),
        ({"*": ["card"]}, {"get_all": []}, set()),
        ({"*": ["card"]}, {"*": []}, set()),
        ({"*": ["card"], "get_all": ["email"]}, {"get_*": []}, {"email"}),
        ({"*": ["card"], "get_all": []}, {"get_all": ["email"]}, {"email"}),
    ],
)
def test_redactions_and_labels_add_up_until_an_empty_list(tmp_path, key, base, own, expected):
    for name, lists, top in (("base", base, {}), ("own", own, {"extends": "base.toml"})):
        tools = {pattern: {key: items} for pattern, items in lists.items()}
        (tmp_path / f"{name}.toml").write_text(tomli_w.dumps({"version": 1, **top, "tools": tools}))
    found = getattr(load(tmp_path / "own.toml").tool("get_all"), key)
    assert sorted(each for each in found if each != "environment") == sorted(expected)


def test_equally_specific_globs_cannot_both_empty_a_list_and_add_to_it():
    with pytest.raises(PolicyError, match="conflicting-globs"):
        policy("tools.'get_*'.redact = ['card']\ntools.'*_all'.redact = []")
