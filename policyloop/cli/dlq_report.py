"""`policyloop dlq report`: one self-contained page."""

import html
import time
from base64 import b64encode
from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from string import Template

import click

from policyloop.cli.common import Problem, echo, echo_json, output_format, printable
from policyloop.cli.dlq_options import letters, marks, private_file, when, with_filters
from policyloop.store import Letter, Store, triage
from policyloop.store.triage import Listing
from policyloop.tooling.timeline import Entry, clip, facts, timeline

PAGE_CHARS = 30_000_000  # shared among the conversations, so that a browser can open the page
_ENTRY_CHARS = 2000
_MARKUP_CHARS = 60
_CAUSES = 5  # one colour each; the rest share a sixth
_BARS = 72
_STEPS = {"a minute": 60, "5 minutes": 300, "15 minutes": 900, "an hour": 3600, "6 hours": 21600, "a day": 86400}
_STEPS |= {"a week": 604_800, "30 days": 2_592_000, "a year": 31_557_600, "a millennium": 31_557_600_000}
Cause = tuple[str, str]


@click.command()
@with_filters("open")
@click.option("-o", "--output", default="dead-letters.html", show_default=True, metavar="FILE", help="Where to write.")
@click.option("--limit", type=click.IntRange(1), default=5000, show_default=True, help="Conversations to include.")
@output_format()
def report(store: Store, chosen: triage.Filter, output: str, limit: int, output_format: str) -> None:
    """Write an HTML report. It shows letters over time, the top causes, and each conversation."""
    if output == "-" and output_format == "json":
        raise Problem("the page and the JSON cannot both go to standard output: give -o FILE")
    listings = triage.find(store, chosen)
    shown = listings[:limit]
    causes = Counter((one.rule, one.tool) for one in listings)
    colours = {cause: index for index, (cause, _) in enumerate(causes.most_common(_CAUSES))}
    page = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    script = page.partition("<script>")[2].partition("</script>")[0]
    head, tail = page.split("$letters")
    with private_file(output) as file:
        file.write(
            Template(head).substitute(
                script_hash=b64encode(sha256(script.encode()).digest()).decode(),
                scope=_safe(" · ".join([*_filters(chosen), f"written {when(time.time())} UTC"])),
                total=f"{len(listings):,}",
                cause_count=f"{len(causes):,}",
                unknown=f"{sum(one.unknown_write for one in listings):,}",
                undelivered=f"{sum(bool(one.deliver_to) for one in listings):,}",
                chart=_chart(listings, colours),
                causes=_causes(causes, colours),
                shown=f"the newest {len(shown):,}" if len(shown) < len(listings) else "newest first",
            )
        )
        for one, letter in triage.read(store, shown):
            file.write(_letter(one, letter, colours, PAGE_CHARS // len(shown)))
        file.write(tail)
    if output_format == "json":
        echo_json({"path": output, "letters": len(listings), "conversations": len(shown)})
    else:
        echo(f"Wrote {letters(len(shown))} to {output}.", err=output == "-")


def _filters(chosen: triage.Filter) -> list[str]:
    """So that whoever is sent the page knows what it leaves out."""
    values = {name: " or ".join(getattr(chosen, name)) for name in ("state", "rule", "tool", "policy")}
    values["context"] = ", ".join(map("=".join, chosen.context))
    values |= {name: when(moment) for name in ("since", "until") if (moment := getattr(chosen, name))}
    return [f"{name}: {value}" for name, value in values.items() if value]


def _safe(text: str) -> str:
    return html.escape(printable(clip(text, _ENTRY_CHARS).replace("\r\n", "\n")))


def _chart(listings: Sequence[Listing], colours: dict[Cause, int]) -> str:
    if not listings:
        return "<p>No letters match.</p>"
    oldest, newest = listings[-1].created_at, listings[0].created_at
    unit, step = next((unit, step) for unit, step in _STEPS.items() if (newest - oldest) / step < _BARS)
    slots = range(int(oldest // step), int(newest // step) + 1)
    bars: dict[int, Counter[int]] = {slot: Counter() for slot in slots}
    for one in listings:
        bars[int(one.created_at // step)][colours.get((one.rule, one.tool), _CAUSES)] += 1
    busiest = max(bars, key=lambda slot: bars[slot].total())
    peak = bars[busiest].total()
    columns = "".join(
        f'<div title="{when(slot * step)}: {letters(bar.total())}">'
        + "".join(f'<i class="c{colour}" style="height:{n / peak:.2%}"></i>' for colour, n in sorted(bar.items()))
        + "</div>"
        for slot, bar in bars.items()
    )
    return (
        f'<p class="dim">Each bar spans {unit}. The tallest has {letters(peak)}, from {when(busiest * step)}.</p>'
        f'<div class="chart" role="img" aria-label="Letters over time">{columns}</div>'
        f'<p class="axis dim"><span>{when(oldest)}</span><span>{when(newest)} UTC</span></p>'
    )


def _causes(causes: Counter[Cause], colours: dict[Cause, int]) -> str:
    total = causes.total()
    return "".join(
        f'<tr><td><button data-cause="{_safe(f"{rule} {tool}")}">{_safe(rule)}</button></td><td>{_safe(tool)}</td>'
        f'<td class="number">{number:,}</td><td class="share">'
        f'<i class="c{colours.get((rule, tool), _CAUSES)}" style="width:{number / total:.1%}"></i></td></tr>'
        for (rule, tool), number in causes.most_common(10)
    )


def _letter(one: Listing, letter: Letter, colours: dict[Cause, int], room: int) -> str:
    tags = "" if one.state == "open" else f'<span class="tag">{one.state}</span>'
    tags += "".join(f'<span class="tag warn">{mark}</span>' for mark in marks(one))
    why = _safe(letter["diagnostic"] if one.tool and letter["diagnostic"] else one.reason)
    heading = {"id": one.id, **facts(letter), "note": one.note, "delivery": one.delivery_error}
    listed = "".join(f"<dt>{name}</dt><dd>{_safe(value)}</dd>" for name, value in heading.items() if value)
    story = "".join(
        f'<dt class="{entry.kind}">{_safe(entry.label)}</dt><dd class="{entry.kind}">{_safe(entry.text)}</dd>'
        for entry in _fit(timeline(letter), room)
    )
    return (
        f'<details id="{one.id}" data-cause="{_safe(f"{one.rule} {one.tool}")}"><summary>'
        f'<i class="c{colours.get((one.rule, one.tool), _CAUSES)}"></i><time>{when(one.created_at)}</time>'
        f'<b>{_safe(one.rule)}</b><span>{_safe(one.tool)}</span><span class="why">{tags}{why}</span>'
        f'</summary><dl>{listed}</dl><dl class="story">{story}</dl></details>\n'
    )


def _fit(entries: list[Entry], room: int) -> list[Entry]:
    """Keep the opening, the deciding rule, and as much of the end as there is room for."""
    start = len(entries)
    while start > 3 and room > 0:
        start -= 1
        room -= min(len(entries[start].text), _ENTRY_CHARS) + _MARKUP_CHARS
    if start <= 3:
        return entries
    deciding = [entry for entry in entries[3:start] if entry.kind == "deciding"]
    gap = Entry("turn", "...", f"{start - 3 - len(deciding):,} entries left out: `policyloop dlq show` has them all")
    return [*entries[:3], gap, *deciding, *entries[start:]]
