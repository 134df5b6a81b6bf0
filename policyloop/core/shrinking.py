"""The mends that make a request smaller: which to try, and what each does to a span of messages.

What the model has seen goes first, and the oldest of that: long results and attachments, then whole turns. The newest
results are cut only if they outweigh the turns. The user's words in the current exchange always stay.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate, count

from policyloop.checks import attachments
from policyloop.checks.content import (
    SERVER_CALLS,
    Json,
    blocks_of,
    capped,
    capped_content,
    of_type,
    readable,
    text_block,
    text_of,
    with_blocks,
    with_note,
)

Measure = Callable[[Json], int]  # the size of a message or a block

_MAX_REQUEST_BYTES = 32_000_000
_BYTES_PER_TOKEN = 4
_FILL = 0.8  # of a known limit. The rest is room for the next turns, since each mend costs the prompt cache
_BLIND_SHARE = 1 / 3  # of the request, to shed when the limit is not known
_MIN_SAVING = 1000  # bytes. A request that cannot lose this much is not too large because of its history
_KEPT_CHARS = 400  # of an old result, whose ends often hold an id, a verdict or a hint
_QUOTED_CHARS = 2000
_CUT = "[This result was cut to make room. Do not repeat a call that changes something just to see it again.]"

_OVER = re.compile(r"(\d+) tokens > (\d+)")
_SUM_OVER = re.compile(r"(\d+) \+ (\d+) > (\d+)")


def for_bytes(request: Json) -> Iterator[Json]:
    size = _total(request, _bytes)
    return _to_fit(request, _bytes, _MAX_REQUEST_BYTES / size if size > _MAX_REQUEST_BYTES else None)


def for_tokens(request: Json, error: str) -> Iterator[Json]:
    fits = None
    if over := _OVER.search(error):
        fits = int(over[2]) / max(1, int(over[1]))
    elif over := _SUM_OVER.search(error):  # the prompt and `max_tokens`
        fits = (int(over[3]) - int(over[2])) / max(1, int(over[1]))
    return _to_fit(request, _cost, fits)


def for_unanswered(request: Json, earlier: int) -> Iterator[Json]:
    """A message that was too long for an earlier run would be too long for every later one."""
    mend = {"kind": "prompts", "start": count_seen(request["messages"]), "end": earlier, "chars": _QUOTED_CHARS}
    unanswered = request["messages"][mend["start"] : earlier]
    saving = sum(map(_bytes, unanswered)) - sum(map(_bytes, with_prompts_cut(unanswered, mend)))
    if saving >= _total(request, _bytes) * _BLIND_SHARE:
        yield mend


def count_seen(messages: list[Json]) -> int:
    """How many messages the model has replied to."""
    return next((at + 1 for at in reversed(range(len(messages))) if messages[at]["role"] == "assistant"), 0)


def for_attachments(messages: list[Json], error: str, named: int | None, tries: int) -> Iterator[Json]:
    """After an error about an image or a document. `tries` mends of this kind have not been enough."""
    held = [
        (index, block) for index, message in enumerate(messages) for block in attachments.within(message["content"])
    ]

    def dropping(is_dropped: Callable[[int, Json], object]) -> Json:
        ordinals = [ordinal for ordinal, (index, block) in enumerate(held) if is_dropped(index, block)]
        return _attachments_mend(messages, ordinals, "the API refused it")

    def keeping_newest(number: int) -> Json:
        return _attachments_mend(messages, list(range(len(held) - number)), "the request had too many")

    if "too many" in error or "too much" in error:
        over = _SUM_OVER.search(error)
        yield keeping_newest(int(int(over[3]) * _FILL) if over else len(held) // 2)
    if "many-image" in error:
        if any(map(_is_too_wide_among_many, attachments.within(messages[-1]["content"]))):
            yield keeping_newest(int(attachments.MANY_IMAGES * _FILL))
        yield dropping(lambda _, block: _is_too_wide_among_many(block))
    kinds = [kind for kind, word in (("image", "image"), ("document", "pdf|document")) if re.search(word, error)]
    suspects = kinds or attachments.KINDS
    yield dropping(lambda _, block: block["type"] in suspects and _is_unsound(block))
    if "download" in error:
        yield dropping(lambda _, block: block["source"]["type"] == "url")
    holders = sorted({index for index, block in held if block["type"] in suspects})
    if named is not None and holders and named <= holders[-1]:
        blamed = [index for index in holders if index >= named][: 2**tries]
    else:
        blamed = holders[-(2**tries) :]  # the older ones have been accepted before
    yield dropping(lambda index, block: index in blamed and block["type"] in suspects)


def _is_too_wide_among_many(block: Json) -> bool:
    return attachments.image_header(block).longest_side > attachments.MAX_SIDE_AMONG_MANY


def _is_unsound(block: Json) -> bool:
    if attachments.problem(block, attachments.Tally()):
        return True
    is_inline_image = block["type"] == "image" and bool(attachments.data_of(block))
    return is_inline_image and not attachments.image_header(block).media_type


def _to_fit(request: Json, measure: Measure, fits: float | None) -> Iterator[Json]:
    """`fits` is the share of the request that the API would take, if it has said."""
    messages, total = request["messages"], _total(request, measure)
    seen = count_seen(messages)
    if fits is None:
        wanted = total * _BLIND_SHARE
        worthwhile = wanted / 4
    else:
        prompt = [{"content": of_type("text", blocks_of(message["content"]))} for message in messages[seen:]]
        if _total({**request, "messages": prompt}, measure) > total * fits:
            return  # it would not fit with no history at all
        wanted = total * (1 - fits * _FILL)
        worthwhile = min(wanted / 4, total * (1 - fits))

    old = [_old_results(messages[:seen], measure, wanted), _attachments(messages, range(seen), measure, wanted)]
    if measure is _bytes:
        old.reverse()
    turns_saving, turns = _old_turns(messages, measure, wanted)
    new_size = sum(map(measure, messages[seen:]))
    share = wanted * new_size / max(1, new_size + turns_saving)
    new = [
        _new_results(messages, seen, measure, share),
        _attachments(messages, range(seen, len(messages)), measure, share),
    ]

    # The least harmful that saves a fair part, or else whatever saves most.
    options = [option for option in old if option[0] >= worthwhile]
    options += sorted([(turns_saving, turns), *new, *old], key=lambda option: -option[0])
    yield from (mend for saving, mend in options if saving >= _MIN_SAVING)


def _old_results(messages: list[Json], measure: Measure, wanted: float) -> tuple[int, Json]:
    """This and the next three return a mend, after the bytes that it saves."""
    savings = [measure(message) - measure(_cut(message, _KEPT_CHARS)) for message in messages]
    start = next((index for index, saving in enumerate(savings) if saving), 0)
    end = _enough(savings, wanted)
    return sum(savings[:end]), {"kind": "results", "start": start, "end": end, "chars": _KEPT_CHARS}


def _new_results(messages: list[Json], start: int, measure: Measure, wanted: float) -> tuple[int, Json]:
    new = messages[start:]
    size = sum(map(measure, new))
    chars = max(
        (len(readable(each)) for message in new for each in of_type("tool_result", message["content"])), default=0
    )
    saving = 0
    while saving < wanted and chars > _KEPT_CHARS:
        chars = max(_KEPT_CHARS, chars * 3 // 4)
        saving = size - sum(measure(_cut(message, chars)) for message in new)
    return saving, {"kind": "results", "start": start, "end": len(messages), "chars": chars}


def _attachments(messages: list[Json], span: range, measure: Measure, wanted: float) -> tuple[int, Json]:
    first = sum(1 for message in messages[: span.start] for _ in attachments.within(message["content"]))
    savings = [
        measure({"content": [each]}) for index in span for each in attachments.within(messages[index]["content"])
    ]
    number = _enough(savings, wanted)
    ordinals = list(range(first, first + number))
    return sum(savings[:number]), _attachments_mend(messages, ordinals, "there was no room for it")


def _old_turns(messages: list[Json], measure: Measure, wanted: float) -> tuple[int, Json]:
    """Turns go up to a reply, or up to a last message that is a new prompt. `keep` is where that exchange began."""
    best = 0, {"kind": "turns", "start": 0, "end": 0, "keep": 0}
    size = kept_size = keep = 0
    unresolved: set[str] = set()  # a server tool's call must not be parted from its result
    for index, message in enumerate(messages):
        is_user = message["role"] == "user"
        follows_reply = index > 0 and messages[index - 1]["role"] == "assistant" and messages[index - 1]["content"]
        has_results = bool(of_type("tool_result", message["content"]))
        if is_user and follows_reply and not has_results:
            keep, kept_size = index, 0
        size += measure(message)
        kept_size += measure(_without_turn(message))
        for block in blocks_of(message["content"]):
            if block["type"] in SERVER_CALLS:
                unresolved.add(block["id"])
            unresolved.discard(block.get("tool_use_id", ""))
        if index + 1 < len(messages):
            can_end = message["role"] != "assistant" and messages[index + 1]["role"] == "assistant"
        else:
            can_end = is_user and not has_results
        if can_end and not unresolved:
            best = size - kept_size, {"kind": "turns", "start": 0, "end": index + 1, "keep": keep}
            if size - kept_size >= wanted:
                break
    return best


def _attachments_mend(messages: list[Json], ordinals: list[int], why: str) -> Json:
    return {"kind": "attachments", "start": 0, "end": len(messages), "ordinals": ordinals, "why": why}


def _enough(savings: list[int], wanted: float) -> int:
    """How many, from the first, save what is wanted. All, if they do not."""
    return next((number for number, saved in enumerate(accumulate(savings), 1) if saved >= wanted), len(savings))


def with_results_cut(messages: list[Json], mend: Json) -> list[Json]:
    return [_cut(message, mend["chars"]) for message in messages]


def with_prompts_cut(messages: list[Json], mend: Json) -> list[Json]:
    def cut(block: Json) -> Json:
        return {**block, "text": capped(block["text"], mend["chars"])} if block["type"] == "text" else block

    return [with_blocks(message, list(map(cut, blocks_of(message["content"])))) for message in messages]


def _cut(message: Json, chars: int) -> Json:
    blocks = []
    for block in blocks_of(message["content"]):
        if block["type"] == "tool_result" and len(readable(block)) > chars + 2 * len(_CUT):
            block = {**block, "content": with_note(capped_content(block["content"], chars), _CUT)}
        blocks.append(block)
    return with_blocks(message, blocks)


def without_attachments(messages: list[Json], mend: Json) -> list[Json]:
    """`ordinals` count the attachments in order, from zero."""
    dropped, ordinals = set(mend["ordinals"]), count()

    def edited(holder: Json) -> Json:
        blocks = []
        for block in blocks_of(holder.get("content")):
            if block["type"] == "tool_result":
                block = edited(block)
            elif block["type"] in attachments.KINDS and next(ordinals) in dropped:
                block = attachments.left_out(block, mend["why"])
            blocks.append(block)
        return with_blocks(holder, blocks)

    return list(map(edited, messages))


def without_turns(messages: list[Json], mend: Json) -> list[Json]:
    """An earlier prompt goes with its replies: left alone, it would read as a request that is still open."""
    edited = list(map(_without_turn, messages))
    for index, message in enumerate(messages[: mend["keep"]]):
        if message["role"] != "system":
            edited[index] = {**message, "content": []}
    return edited


def _without_turn(message: Json) -> Json:
    if message["role"] == "assistant":
        return {**message, "content": []}
    return with_blocks(message, [block for block in blocks_of(message["content"]) if block["type"] != "tool_result"])


def opening(stored: list[Json], left: list[Json]) -> list[Json]:
    """What stands for the `stored` messages, of which `without_turns` has `left` these: a note, then what was kept."""
    note = ["[Earlier turns of this conversation are left out to make room."]
    first = text_of(blocks_of(stored[0]["content"]))
    if first and not left[0]["content"]:
        note.append(f"It began with this message: {capped(first, _QUOTED_CHARS)!r}")
    calls = Counter(use["name"] for message in stored for use in of_type("tool_use", message["content"]))
    if calls:
        note.append(f"These calls were made in them: {', '.join(f'{name} ({n})' for name, n in calls.items())}.")
        note.append("Do not repeat one that changes something without checking first.")
    words = [block for message in left if message["role"] == "user" for block in blocks_of(message["content"])]
    system = [message for message in left if message["role"] == "system"]
    return [{"role": "user", "content": [text_block("\n".join(note) + "]"), *words]}, *system]


def estimated_tokens(request: Json) -> int:
    return _total(request, _cost) // _BYTES_PER_TOKEN


def _total(request: Json, measure: Measure) -> int:
    preamble = {"system": request.get("system"), "tools": request.get("tools")}
    return _bytes(preamble) + sum(map(measure, request["messages"]))


def _bytes(value: Json) -> int:
    return len(json.dumps(value, ensure_ascii=False).encode())


def _cost(message: Json) -> int:
    """The bytes of text that would take as many tokens."""
    size = _bytes(message)
    for block in attachments.within(message["content"]):
        size += attachments.estimated_tokens(block) * _BYTES_PER_TOKEN - len(attachments.data_of(block))
    return size
