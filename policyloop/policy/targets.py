"""The [dlq] tables: where letters go, and which target hears of pauses."""

from policyloop.policy.draft import Draft

# A target is one text, which the store keeps beside what it owes. So a webhook's secret travels as a URL's fragment.
SECRET = "#secret="


def compile_targets(draft: Draft) -> dict[str, str]:
    """Each target's URL, with its `${VARIABLES}` unexpanded."""
    targets = {}
    for name, entry in draft.tables("dlq", "url").items():
        secret = entry.get("secret")
        targets[name] = entry["url"].value + (SECRET + secret.value if secret else "")
    return targets


def pause_target(draft: Draft) -> str | None:
    found = None
    for name in draft.layers.merged("dlq"):
        pauses = draft.layers.merged("dlq", name).get("pauses")
        if not (pauses and pauses.value):
            continue
        draft.used.add(("dlq", name))
        if found:
            draft.error(pauses.place, "bad-value", f"pauses already go to `{found}`", "set it for one target only")
        found = found or name
    return found
