"""Mends a request that the API has refused. Only the copy that is sent changes: the stored history stays whole.

A mend is a small JSON object, such as {"kind": "thinking", "start": 1, "end": 7}. `start` and `end` index the stored
messages, which are only ever added to. So a mend gives the same copy in every later request, and the prompt cache and
the thinking that follows it stay valid. Mends apply in order. One that removes a message empties it, so that indexes
hold, and empty messages are dropped last.

The error's words choose which mends to consider, the least first. The first that changes the request is taken. No mend
anticipates another: if a shortened result invalidates later thinking, the API says so, and the next mend answers that.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

from policyloop.checks.content import SERVER_CALLS, Json, blocks_of, is_blank, of_type
from policyloop.core import repairs, shrinking

Mend = Json

WINDOW_FULL = "The reply was cut off, because the conversation has filled the model's context window."

_REFUSALS = (400, 413, 422, 200)  # an error in mid-stream has status 200
_TOO_LARGE = re.compile(
    r"(request|payload|body|entity)[ _a-z]{0,20}too[ _](large|big)|request exceeds the max|text bytes"
)
_TOO_LONG = re.compile(
    r"(prompt|input|conversation|request|messages?) (is |are )?too long|context[ _](length|window|limit|size)"
    r"|maximum (context|prompt)|too many (input )?tokens|input tokens?.{0,40}exceed"
)
_CACHE = re.compile(r"cache_?(control|point)|prompt caching")
_THINKING = re.compile(r"signature|thinking.{0,60}block|block.{0,60}thinking|content\.\d+\.(redacted_)?thinking")
_ATTACHMENT = re.compile(r"image|\bpdf\b|document\b|documents|\bmedia\b|download")
_PATH = re.compile(r"messages[./\[](\d+)")

# Each kind that changes messages, with what a decision says of it.
_EDITS: dict[str, tuple[Callable[[list[Json], Mend], list[Json]], str]] = {
    "results": (shrinking.with_results_cut, "long results are cut"),
    "prompts": (shrinking.with_prompts_cut, "an earlier message that was too long to be answered is cut"),
    "attachments": (shrinking.without_attachments, "some images or documents are replaced by a note"),
    "turns": (shrinking.without_turns, "the oldest turns are replaced by a note"),
    "thinking": (repairs.without_thinking, "earlier thinking is left out"),
    "structure": (repairs.restructured, "blocks that break the API's rules are corrected"),
    "blanks": (repairs.without_blanks, "blank text is left out"),
    "plain": (repairs.as_plain_text, "a message is reduced to its text, calls and results"),
    "marks": (repairs.without_marks, "earlier cache marks are left out"),
}
_CACHE_MENDS = {"cache_on_block": "the cache mark is on the last block", "cache_off": "no new cache mark is set"}


def next_mend(status: int, text: str, request: Json, mends: Sequence[Mend], earlier: int = 0) -> Mend | None:
    """What to try after a refusal, or None if nothing can help.

    `request` is as it was before any of `mends`. Its first `earlier` messages are from before this run.
    """
    if status not in _REFUSALS:
        return None
    try:
        if _ends_in_blank_prompt(request["messages"]):
            return None
        refused = mended(request, mends)
        edited = {**request, "messages": _edited(request["messages"], mends)}
        for mend in _candidates(status, text.lower(), edited, mends, earlier):
            if mended(request, [*mends, mend]) != refused:
                return mend
    except (LookupError, TypeError, AttributeError):  # the caller's messages are malformed, as the API has said
        return None
    return None


def mended(request: Json, mends: Sequence[Mend]) -> Json:
    """The copy to send."""
    return with_cache_mends({**request, "messages": mended_messages(request["messages"], mends)}, mends)


def mended_messages(messages: list[Json], mends: Sequence[Mend]) -> list[Json]:
    """Messages from `reach(mends)` on are neither read nor changed."""
    end = reach(mends)
    edited = _edited(messages[:end], mends)
    dropped = max((mend["end"] for mend in mends if mend["kind"] == "turns"), default=0)
    if dropped:
        edited = [*shrinking.opening(messages[:dropped], edited[:dropped]), *edited[dropped:]]
    return [*filter(_is_sent, edited), *messages[end:]]


def with_cache_mends(request: Json, mends: Sequence[Mend]) -> Json:
    kinds = {mend["kind"] for mend in mends}
    if "cache_off" in kinds:
        *earlier, last = request["messages"]
        rest = {name: value for name, value in request.items() if name != "cache_control"}
        return {**rest, "messages": [*earlier, repairs.unmarked(last)]}
    return with_mark_on_last_block(request) if "cache_on_block" in kinds else request


def with_mark_on_last_block(request: Json) -> Json:
    """The request with its top-level cache mark moved to where every cloud and gateway takes it."""
    moved = dict(request)
    mark = moved.pop("cache_control", None)
    *earlier, last = request["messages"]
    blocks = blocks_of(last["content"])
    if mark and blocks and last["role"] == "user":
        moved["messages"] = [*earlier, {**last, "content": [*blocks[:-1], {**blocks[-1], "cache_control": mark}]}]
    return moved


def reach(mends: Sequence[Mend]) -> int:
    """How many messages, from the first, the mends are about."""
    return max((mend.get("end", 0) for mend in mends), default=0)


def reason(mend: Mend) -> str:
    change = _CACHE_MENDS.get(mend["kind"]) or _EDITS[mend["kind"]][1]
    return f"The request is made again, mended: {change}. The stored history is unchanged."


def carried_over(mends: Sequence[Mend], before: list[Json], now: list[Json]) -> list[Mend]:
    """The mends made on the history `before` that still hold for `now`, which a caller may have edited."""
    if not mends:
        return []
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(before, now, strict=False))))
    edits = [mend for mend in mends if mend["kind"] not in _CACHE_MENDS]
    valid = takewhile(lambda mend: mend["kind"] in _EDITS and mend["end"] <= shared, edits)
    return [*(mend for mend in mends if mend["kind"] in _CACHE_MENDS), *valid]


def is_worth_asking_again(reply: Json) -> bool:
    """Whether a reply ran out of window and can be discarded. One that called a server tool may have had effects."""
    if reply.get("stop_reason") != "model_context_window_exceeded":
        return False
    return not any(block["type"] in SERVER_CALLS or "tool_use_id" in block for block in reply["content"])


def _edited(messages: list[Json], mends: Sequence[Mend]) -> list[Json]:
    edited = list(messages)
    for mend in mends:
        if mend["kind"] in _EDITS:
            span = slice(mend["start"], mend["end"])
            edited[span] = _EDITS[mend["kind"]][0](edited[span], mend)
    return edited


def _ends_in_blank_prompt(messages: list[Json]) -> bool:
    return messages[-1]["role"] == "user" and all(map(is_blank, blocks_of(messages[-1]["content"])))


def _is_sent(message: Json) -> bool:
    return bool(message["content"]) or message["role"] == "system"


def _candidates(status: int, text: str, request: Json, mends: Sequence[Mend], earlier: int) -> Iterator[Mend]:
    """`request` holds the messages as they are after `mends`, the emptied ones included."""
    messages = request["messages"]
    count, named = len(messages), _named_message(text, messages)

    def edit(kind: str, start: int = 0, end: int = count) -> Mend:
        return {"kind": kind, "start": start, "end": end}

    if status == 413 or _TOO_LARGE.search(text):
        yield from shrinking.for_unanswered(request, earlier)
        yield from shrinking.for_bytes(request)
    elif _TOO_LONG.search(text):
        yield from shrinking.for_unanswered(request, earlier)
        yield from shrinking.for_tokens(request, text)
    elif _CACHE.search(text):
        if "maximum of" in text:
            yield edit("marks", end=count - 1)
        yield from ({"kind": "cache_on_block"}, {"kind": "cache_off"}, edit("marks"))
    elif text.startswith(("tools.", "tools:", "system.", "system:")):
        return  # the caller's to correct
    else:
        yield edit("structure")
        if _THINKING.search(text):
            # A block that fails takes all later ones with it.
            yield from (edit("thinking", named or 0), edit("thinking"))
        if "text content blocks" in text or "is blank" in text:
            yield edit("blanks")
        if _ATTACHMENT.search(text):
            tries = sum(mend["kind"] == "attachments" and mend["end"] == count for mend in mends)
            yield from shrinking.for_attachments(messages, text, named, tries)
        if "tool reference" in text:  # to a tool that is no longer offered
            named = next((index for index, message in enumerate(messages) if _has_reference(message)), None)
        if named is not None:
            # If one message was not enough, the rest are likely to have the same fault.
            if not mends or mends[-1]["kind"] != "plain":
                yield edit("plain", named, named + 1)
            yield edit("plain", named)


def _named_message(text: str, messages: list[Json]) -> int | None:
    """The stored index of the message that the error names. The API joins neighbours, so it may be too low."""
    path = _PATH.search(text)
    sent = [index for index, message in enumerate(messages) if _is_sent(message)]
    if path is None or not sent:
        return None
    return sent[min(int(path[1]), len(sent) - 1)]


def _has_reference(message: Json) -> bool:
    return any(of_type("tool_reference", each.get("content")) for each in of_type("tool_result", message["content"]))
