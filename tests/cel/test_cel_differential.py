"""Random expressions against Google's C++ runtime, and against the checker's own promise."""

import re
from random import Random

from cel_expr_python import cel as google
from cel_expr_python.ext import ext_bindings, ext_strings

from policyloop import cel
from tests.cel.expressions import VARIABLES, bindings, expression
from tests.cel.test_cel_conformance import spell

TYPE_ERRORS = {"type-mismatch", "not-boolean", "unknown-function", "unknown-variable", "bad-value"}


def ours(source, values):
    try:
        value = cel.compile(source).evaluate(values)
    except cel.CelError:
        return "error"
    return spell(value), cel.compile(f"type({source}) == uint").evaluate(values)


def theirs(environment, source, values):
    # It takes no times as data, so they go in as text.
    source = re.sub(r"\bat\b", f"timestamp('{values['at'].isoformat()}')", source)
    source = re.sub(r"\bspan\b", f"duration('{values['span'].total_seconds()}s')", source)
    try:
        result = environment.compile(source, disable_check=True).eval(data=values)
    except RuntimeError:
        return "error"
    if result.type() == google.Type.ERROR:
        return "error"
    return spell(result.plain_value()), result.type() == google.Type.UINT


def test_values_types_and_errors_agree_with_the_cpp_runtime():
    environment = google.NewEnv(
        variables=dict.fromkeys(VARIABLES, google.Type.DYN),
        extensions=[ext_bindings.ExtBindings(), ext_strings.ExtStrings()],
    )
    random, errors = Random(3), 0
    for _ in range(5000):
        source, values = expression(random, depth=random.randint(1, 4)), bindings(random)
        outcome = ours(source, values)
        assert outcome == theirs(environment, source, values), (source, values)
        errors += outcome == "error"
    assert 500 < errors < 2000


def test_what_the_checker_accepts_meets_no_type_error():
    declared = {name: kind for name, (kind, _) in VARIABLES.items()}
    random, accepted, refused = Random(4), 0, 0
    while accepted < 3000:
        source = expression(random, depth=random.randint(1, 3), slips=0.15)
        if "dyn(" in source:
            continue
        try:
            program = cel.compile(source, declared)
        except cel.CelError:
            refused += 1
            continue
        accepted += 1
        for _ in range(3):
            try:
                program.evaluate(bindings(random))
            except cel.CelError as error:
                assert error.problems[0].name not in TYPE_ERRORS, source
    assert 300 < refused < accepted
