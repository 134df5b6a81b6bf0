import pytest

from policyloop.cel.spelling import closest, nearest, suggest

KNOWN = ["production", "staging", "refund", "record_id", "get_order"]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("prod", "production"),
        ("Staging", "staging"),
        ("refnud", "refund"),
        ("recordId", "record_id"),
        ("order", "get_order"),
        ("functions.get_order", "get_order"),
        ("banana", ""),
        ("", ""),
        ("refund" * 9999, ""),
    ],
    ids=lambda word: word[:20],
)
def test_nearest(word, expected):
    assert nearest(word, KNOWN) == nearest(word, [*(f"zone-{n}" for n in range(5000)), *KNOWN]) == expected


def test_closest_takes_only_a_misspelling():
    assert [closest(word, KNOWN, 0.8) for word in ("refnud", "prod", "")] == ["refund", "", ""]


def test_with_nothing_near_the_choices_are_listed():
    assert suggest("banana", ["a", "b"]) == "use one of: a, b"
    assert suggest("banana", map(str, range(99))).endswith("19, ...")
    assert suggest("banana", []) == "none is declared"
