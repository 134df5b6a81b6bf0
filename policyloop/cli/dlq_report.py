"""`policyloop dlq report`: one self-contained page. The letters are JSON in it, which dlq_report.js shows as text."""

import json
import math
import time
from base64 import b64encode
from collections.abc import Iterator, Sequence
from hashlib import sha256
from pathlib import Path

import click

from policyloop.checks.content import Json
from policyloop.cli.common import Problem, echo, echo_json, output_format
from policyloop.cli.dlq_next import APP, next_steps, quoted, store_option
from policyloop.cli.dlq_options import delivery_of, letters, private_file, with_filters
from policyloop.store import NoSuchLetter, Store, StoreError, triage
from policyloop.store.triage import Filter, Listing
from policyloop.terminal import printable
from policyloop.tooling.redrive import reason_to_skip
from policyloop.tooling.timeline import Entry, Timeline, clip, when

# Each is shared among the conversations, so that a browser can open the page.
PAGE_CHARS = 30_000_000  # of the text that is shown
WORD_CHARS = 15_000_000  # of the words that only a search sees
_ENTRY_CHARS = 2000
_MARKUP_CHARS = 25
_FILTER_CHARS = 200  # a longer context value is no filter


@click.command()
@with_filters("open", "paused")
@click.option("--search", default="", metavar="WORDS", help="Only letters that have all these words, anywhere.")
@click.option("-o", "--output", default="dead-letters.html", show_default=True, metavar="FILE", help="Where to write.")
@click.option("--limit", type=click.IntRange(1), default=5000, show_default=True, help="Conversations to include.")
@output_format()
def report(store: Store, chosen: Filter, search: str, output: str, limit: int, output_format: str) -> None:
    """Write an HTML report: letters by time, cause and tenant, each conversation, and what to type next."""
    if output == "-" and output_format == "json":
        raise Problem("the page and the JSON cannot both go to standard output: give -o FILE")
    listings = triage.find(store, chosen)
    if search.strip():
        listings = [one for one in listings if _has_words(store, one, search)]
    # Where there is no room for all, those that need a person come first.
    urgent_first = sorted(listings, key=lambda one: one.state != "paused" and not one.unknown_write)
    told = {one.id for one in urgent_first[:limit]}

    page = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    script = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    page = page.replace("$script_hash", b64encode(sha256(script.encode()).digest()).decode())
    head, tail = page.split("$data")
    with private_file(output) as file:
        file.write(head)
        file.writelines(_data(store, listings, told, _scope(store, chosen, search)))
        file.write(tail.replace("$script", script))
    if output_format == "json":
        echo_json({"path": output, "letters": len(listings), "conversations": len(told)})
    else:
        echo(f"Wrote {letters(len(listings))} to {output}.", err=output == "-")


def _data(store: Store, listings: Sequence[Listing], told: set[str], scope: Json) -> Iterator[str]:
    """The page's JSON, with one conversation in memory at a time."""
    values: dict[tuple[str, str], int] = {}  # of all that can be filtered by, numbered
    word_chars, untold = WORD_CHARS, len(told)
    yield '{"letters":['
    for index, one in enumerate(listings):
        row = _row(one, values)
        if one.id in told:
            row |= _conversation(store, one, PAGE_CHARS // len(told), word_chars // untold)
            word_chars -= len(row.get("words", ""))
            untold -= 1
        yield f"{',' if index else ''}\n{_encoded(row)}"
    options = [[_shown(name), _shown(value), _option(name, value)] for name, value in values]
    yield f'],"values":{_encoded(options)},"scope":{_encoded(scope)}}}'


def _encoded(value: object) -> str:
    """With no `<`, nothing in it can end its script element."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def _shown(text: str) -> str:
    return printable(text.replace("\r\n", "\n"))


def _option(name: str, value: str) -> str:
    """The filter of the `dlq` commands for this value."""
    if name.startswith("context."):
        key = name if name.startswith("context.context.") else name.removeprefix("context.")  # the option drops one
        return f"--context {quoted(f'{key}={value}')}"
    return f"--{name} {quoted(value)}"


def _scope(store: Store, chosen: Filter, search: str) -> Json:
    """What the page covers, for whoever is sent it and for the commands that it writes."""
    now = time.time()
    values = {name: getattr(chosen, name) for name in ("state", "rule", "tool", "policy")}
    values |= {f"context.{key}": [value] for key, value in chosen.context}
    said = {name: " or ".join(wanted) for name, wanted in values.items()}
    said |= {name: when(moment) for name in ("since", "until") if (moment := getattr(chosen, name))}
    said["search"] = search.strip()
    text = [store.database.name, *(f"{name}: {value}" for name, value in said.items() if value)]
    values["state"] = chosen.state or ["all"]
    return {
        "text": _shown(" · ".join([*text, f"written {when(now)} UTC"])),
        "options": {_shown(name): [_option(name, value) for value in wanted] for name, wanted in values.items()},
        "since": chosen.since,
        "until": min(chosen.until or math.inf, now),
        "search": _shown(search),
        "hasAllDue": not chosen.state or {"open", "paused"} <= set(chosen.state),
        "store": store_option(),
        "app": APP,
    }


def _row(one: Listing, values: dict[tuple[str, str], int]) -> Json:
    """What the page has of every letter."""
    pairs = [("state", one.state), ("rule", one.rule), ("tool", one.tool), ("policy", one.policy)]
    pairs += [(f"context.{key}", value) for key, value in one.context.items() if len(value) <= _FILTER_CHARS]
    marks = {
        "ready": reason_to_skip(one, unknown_writes=False, nested=False, copies=False) is None,
        "paused": one.state == "paused" and not one.is_answered,
        "answered": one.state == "paused" and one.is_answered,
        "unknown": one.unknown_write,
        "undelivered": one.deliver_to,
        "nested": one.nested,
        "copy": one.is_copy,
    }
    return {
        "id": one.id,
        "at": one.created_at,
        "values": [values.setdefault(pair, len(values)) for pair in pairs],
        "marks": [mark for mark, holds in marks.items() if holds],
        "why": _shown(one.reason),
    }


def _read(store: Store, one: Listing) -> tuple[Timeline, dict[str, str]] | str:
    """A letter's timeline and its heading, or why it has none. One bad letter must not keep the others from view."""
    try:
        timeline = Timeline(store.get(one.id), store)
    except (NoSuchLetter, StoreError) as error:
        return str(error)
    heading = {"id": one.id, **timeline.facts(), "note": one.note, "delivery": delivery_of(one)}
    return timeline, {name: value for name, value in heading.items() if value}


def _has_words(store: Store, one: Listing, search: str) -> bool:
    found = _read(store, one)
    if isinstance(found, str):
        return True  # it may have them, and the page says that it could not be read
    timeline, heading = found
    texts = [one.state, *heading.values(), *(f"{entry.label} {entry.text}" for entry in timeline.entries())]
    whole = _shown("\n".join(texts)).lower()
    return all(word in whole for word in search.lower().replace('"', " ").split())


def _conversation(store: Store, one: Listing, room: int, word_room: int) -> Json:
    found = _read(store, one)
    if isinstance(found, str):
        return {"problem": _shown(found)}
    timeline, heading = found
    entries = timeline.entries()
    kept, left_out = _fit(entries, room)
    shortened = [text for text in (*heading.values(), *(entry.text for entry in kept)) if len(text) > _ENTRY_CHARS]
    words = _words([*shortened, *(f"{entry.label} {entry.text}" for entry in left_out)])
    doubted = heading.get("warning", "").partition("\n")[2]
    why = heading.get("waiting") or doubted or (one.tool and heading.get("last error")) or one.reason
    return {
        "why": _clipped(why[:300]),
        "facts": [[name, _clipped(value)] for name, value in heading.items()],
        "story": [[entry.kind, _clipped(entry.label), _clipped(entry.text)] for entry in kept],
        "steps": [[_clipped(step.why), step.command] for step in next_steps(one, timeline)],
        "words": words[:word_room],
        "isWhole": len(words) <= word_room,
    }


def _clipped(text: str) -> str:
    return _shown(clip(text, _ENTRY_CHARS))


def _words(texts: Sequence[str]) -> str:
    """Each word once. What is searched for has no spaces, so it is in these if it is in the texts."""
    return _shown(" ".join(dict.fromkeys(word for text in texts for word in text.lower().split())))


def _fit(entries: list[Entry], room: int) -> tuple[list[Entry], list[Entry]]:
    """Keep the opening, the deciding rule, and as much of the end as there is room for. Also returns the others."""
    start = len(entries)
    while start > 3 and room > 0:
        start -= 1
        room -= min(len(entries[start].text), _ENTRY_CHARS) + _MARKUP_CHARS
    deciding = [entry for entry in entries[3:start] if entry.kind == "deciding"]
    left_out = [entry for entry in entries[3:start] if entry.kind != "deciding"]
    if not left_out:
        return entries, []
    gap = Entry("turn", "...", f"{len(left_out):,} entries left out")
    return [*entries[:3], gap, *deciding, *entries[start:]], left_out
