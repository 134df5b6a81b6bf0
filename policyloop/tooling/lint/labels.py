"""Find the labels that an expression waits for and that nothing gives, which leave a rule silent."""

from collections.abc import Collection, Iterator

from policyloop.cel.spelling import closest, suggest
from policyloop.cel.tree import Node
from policyloop.policy import Finding, Policy
from policyloop.policy.draft import Draft
from policyloop.tooling.lint.constants import Constants, Text

_LABELS = ("run", "labels")


def labels_given(policy: Policy) -> Iterator[str]:
    for settings in policy.patterns.values():
        yield from settings["labels"].value if "labels" in settings else ()
    for rule in policy.rules:
        yield from rule.labels if rule.mode == "enforce" else ()


def unknown_labels(draft: Draft, given: Collection[str], shared: Collection[str]) -> Iterator[Finding]:
    """`given` are those of all the policies being linted, since a label passes from a sub-agent to its parent.

    A `shared` file may leave it to each team to give a label, so there only a near miss is reported.
    """
    for expression in draft.expressions.compiled:
        constants = Constants(expression, draft)
        for text in (text for node in expression.program.tree.walk() for text in _tested(node, constants)):
            if text.value in given:
                continue
            help = suggest(text.value, sorted(given), "give it with a tool's `labels`, or with a `label` rule")
            finding = text.finding("unknown-label", f"nothing gives the label `{text.value}`", help, severity="warning")
            if finding.file not in shared or closest(text.value, given, cutoff=0.8):
                yield finding


def _tested(node: Node, constants: Constants) -> Iterator[Text]:
    if node.kind != "call":
        return
    if node.value == "in" and node.children[1].path == _LABELS:
        yield from constants.texts(node.children[0])
    elif node.value.startswith("sets.") and any(child.path == _LABELS for child in node.children):
        yield from (text for child in node.children for text in constants.items(child))
    for side, texts in constants.comparisons(node):
        over = constants.range_of(side)
        if over and over.path == _LABELS:
            yield from texts
