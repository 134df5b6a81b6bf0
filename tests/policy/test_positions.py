"""The position scanner agrees with tomllib on documents written in every style."""

import json
import tomllib

import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from policyloop.policy import positions

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)

texts = st.text(st.sampled_from("ab \t\n\"'\\#=[]{}.,é日🙂\x01"), max_size=8)
scalars = texts | st.integers() | st.floats(allow_nan=False) | st.booleans() | st.dates() | st.datetimes()
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3))
documents = st.dictionaries(
    texts, values | st.lists(st.dictionaries(texts, values, max_size=2), max_size=2), max_size=4
)


class Writer:
    """Writes TOML, choosing at random among the spellings that the format allows."""

    def __init__(self, random):
        self.pick = random.choice

    def gap(self):
        return self.pick(["", " ", "\t "])

    def newline(self):
        return self.pick(["\n", "\n\n  ", ' # [a] = "b\n'])

    def char(self, char, raw):
        plain = char if char in raw else json.dumps(char, ensure_ascii=False)[1:-1]
        return self.pick([plain, plain, f"\\U{ord(char):08x}", f"\\u{ord(char):04X}" if ord(char) < 2**16 else plain])

    def string(self, text, multiline=True):
        forms = ['"' + "".join(self.char(char, "") for char in text) + '"']
        if not set(text) & set("'\n\x01"):
            forms.append(f"'{text}'")
        if multiline:
            folds = ("" if char.isspace() else self.pick(["", "\\ \n\n  "]) for char in text)
            forms.append(
                '"""\n' + "".join(fold + self.char(c, "\n") for fold, c in zip(folds, text, strict=True)) + '"""'
            )
            if "'''" not in text and "\x01" not in text:
                forms.append(f"'''\n{text}'''")
        return self.pick(forms)

    def key(self, *names):
        parts = (name if name.isascii() and name.isalpha() else self.string(name, False) for name in names)
        return self.gap() + f"{self.gap()}.{self.gap()}".join(parts) + self.gap()

    def pairs(self, name, value, prefix=()):
        if isinstance(value, dict) and value and self.pick([True, False]):
            return [pair for item in value.items() for pair in self.pairs(*item, (*prefix, name))]
        return [f"{self.key(*prefix, name)}={self.gap()}{self.value(value)}"]

    def value(self, value):
        if isinstance(value, dict):
            return "{" + ",".join(pair for item in value.items() for pair in self.pairs(*item)) + self.gap() + "}"
        if isinstance(value, list):
            return "[" + "".join(f"{self.value(item)},{self.pick(['', self.newline()])}" for item in value) + "]"
        return self.string(value) if isinstance(value, str) else tomli_w.dumps({"v": value})[4:-1]

    def table(self, table, path=()):
        text = later = ""
        for name, value in table.items():
            inner, headed = (*path, name), self.pick([True, False])
            if headed and isinstance(value, dict):
                later += f"[{self.key(*inner)}]{self.newline()}{self.table(value, inner)}"
            elif headed and isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
                later += "".join(f"[[{self.key(*inner)}]]{self.newline()}{self.table(item, inner)}" for item in value)
            else:
                text += "".join(pair + self.newline() for pair in self.pairs(name, value))
        return text + later


def walk(value, key=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for part, item in items:
        yield (*key, part), item
        yield from walk(item, (*key, part))


@quick
@given(documents, st.randoms(use_true_random=True), st.booleans())
def test_every_key_and_value_is_found(document, random, by_library):
    text = tomli_w.dumps(document, multiline_strings=True) if by_library else Writer(random).table(document)
    expected, entries = dict(walk(tomllib.loads(text))), positions.scan(text)
    assert entries.keys() == expected.keys()
    for key, entry in entries.items():
        if isinstance(key[-1], str):
            assert tomllib.loads(text[slice(*entry.key)] + "=0") == {key[-1]: 0}
        if entry.key != entry.value or not isinstance(expected[key], dict | list):
            assert tomllib.loads("v=" + text[slice(*entry.value)]) == {"v": expected[key]}


@quick
@given(texts, texts, st.randoms(use_true_random=True))
def test_a_character_is_found_within_its_string(before, after, random):
    text = "v = " + Writer(random).string(f"{before}Z{after}")
    span = positions.within_string(text, positions.scan(text)["v",].value, len(before), 1)
    assert text[slice(*span)] in ("Z", "\\u005A", "\\U0000005a")


def test_brackets_and_dots_in_strings_and_comments_are_not_nesting():
    assert positions.too_deep(f'a = "{"[." * 99}" # {"{" * 99}\nb = [{"1.5, " * 99}]', 4) is None
