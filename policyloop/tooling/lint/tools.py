"""Check a policy against the definitions of the tools that it will govern."""

from collections.abc import Iterator, Sequence
from typing import Any

from policyloop.cel.spelling import suggest
from policyloop.cel.tree import Node
from policyloop.checks.schema_strict import strict_problems
from policyloop.policy import Finding, Policy, globs
from policyloop.policy.draft import Draft
from policyloop.policy.expressions import Expression
from policyloop.policy.source import Place, dotted
from policyloop.tooling.known_tools import Schema, Schemas
from policyloop.tooling.lint.names import TOOL_NAME, past_calls
from policyloop.tooling.lint.rules import comparison, conjuncts

_INPUT: tuple[str, ...] = ("call", "input")
_JSON_TYPES = {str: {"string"}, bool: {"boolean"}, int: {"integer", "number"}, float: {"integer", "number"}}
_SCALARS = ("string", "boolean", "integer", "number", "null")


def tool_findings(draft: Draft, policy: Policy, schemas: Schemas) -> Iterator[Finding]:
    for pattern, settings in policy.patterns.items():
        for setting in filter(None, map(settings.get, ("fingerprint.ignore", "fingerprint.only"))):
            for index, path in enumerate(setting.value):
                yield from _check_path(path, setting.place.at(index), _matching([pattern], schemas))
    for rule in policy.rules:
        for path, _ in rule.sets:
            yield from _check_path(path, rule.place.at("set", path), _matching(rule.tools, schemas), on_key=True)
    for expression in draft.expressions.compiled:
        yield from _check_expression(expression, schemas)
    for name, schema in schemas.items():
        if schema is not None:
            yield from _check_settings(name, schema, policy, list(draft.layers)[-1].source.at("tools"))


def _check_path(path: str, place: Place, tools: Schemas, *, on_key: bool = False) -> Iterator[Finding]:
    steps = path.split(".")
    for depth in range(len(steps)):
        if unknown := _unknown_field(steps[: depth + 1], tools):
            yield place.finding("unknown-input-field", *unknown, on_key=on_key)


def _check_settings(name: str, schema: Schema, policy: Policy, tools_table: Place) -> Iterator[Finding]:
    settings, tool = policy.settings(name), policy.tool(name)
    if not tool.allow:
        return
    if tool.effect_source == "default" and not policy.mcp.trust_annotations:
        message = f"`{name}` has no declared effect, so it counts as a write and is not retried"
        if tool.is_likely_read:
            message = f"`{name}` has no declared effect, so it is not retried, and by its name it may be repeated"
        help = f'under [{dotted(("tools", name))}], set effect to "read", "idempotent" or "write"'
        yield tools_table.at(name).finding("undeclared-effect", message, help, severity="warning", on_key=True)
    if (strict := settings.get("strict")) and strict.value:
        for problem in strict_problems(schema):
            message = f"strict mode would refuse the schema of `{name}`: {problem}"
            help = "change the schema, or drop `strict`; a run loosens what it safely can, and otherwise does not start"
            yield strict.place.finding("strict-schema", message, help, severity="warning")


def _check_expression(expression: Expression, schemas: Schemas) -> Iterator[Finding]:
    tree, place = expression.program.tree, expression.place
    nodes, named = list(tree.walk()), list(_names_required(tree))
    tools = _matching(expression.tools, schemas)
    for names in named:
        tools = {name: tools[name] for name in names if name in tools}
    inputs: dict[tuple[str, ...], Schemas] = {(name, "input"): schemas for name in past_calls(nodes)}
    inputs[_INPUT] = tools
    for node in nodes:
        owners, field = inputs.get(node.path[:2]), node.path[2:]
        if owners and field and (unknown := _unknown_field(field, owners)):
            yield expression.finding(node, "unknown-input-field", *unknown)

    # Only before a call is its input sure to fit the schema, and a failure to read it a refusal.
    rule = place.source.data["rules"][place.key[1]] if place.key[0] == "rules" else {}
    if rule.get("on") == "tool_call" or place.key[0] == "quotas":
        yield from _impossible_inputs(expression, nodes, tools)
        if "set" in place.key[2:3] and "when" in rule:  # which may be its guard
            return
        if sum(node.path == ("tool",) for node in nodes) == len(named):  # Else it picks tools in some other way.
            yield from _unguarded_fields(expression, nodes, tools)


def _names_required(condition: Node) -> Iterator[list[str]]:
    """The names in each term that holds only for some tools, such as `tool.name in ["a", "b"]`."""
    for found in filter(None, map(comparison, conjuncts(condition))):
        if (found.path, found.op) == (TOOL_NAME, "==") and all(map(Node.is_text, found.operands)):
            yield [name.value for name in found.operands]


def _impossible_inputs(expression: Expression, nodes: list[Node], tools: Schemas) -> Iterator[Finding]:
    for found in filter(None, map(comparison, nodes)):
        if found.path[:2] != _INPUT or not (shapes := _shapes(found.path[2:], tools)):
            continue
        field, types = ".".join(found.path[2:]), [_types(shape) for shape in shapes]
        lists = [_part(shape, "enum", list) for shape in shapes if shape.get("type") != "null"]
        choices = [choice for each in lists for choice in each] if all(lists) and found.op in ("==", "!=") else []
        for literal in found.operands:
            if literal.kind != "literal" or not (fitting := _JSON_TYPES.get(type(literal.value))):
                continue
            if all(each and not each & fitting for each in types):
                message = f"`{field}` is of type {' or '.join(sorted(set[str]().union(*types)))}"
                yield expression.finding(literal, "impossible-input", message, "compare it with a value of its type")
            elif choices and literal.value not in choices:
                message, help = f"`{field}` is never {literal.value!r}", suggest(str(literal.value), map(str, choices))
                yield expression.finding(literal, "impossible-input", message, help)


def _unguarded_fields(expression: Expression, nodes: list[Node], tools: Schemas) -> Iterator[Finding]:
    memberships = (node.children for node in nodes if (node.kind, node.value) == ("call", "in"))
    tested = {(*container.path, key.value) for key, container in memberships}
    tested |= {node.path for node in nodes if node.kind == "has"}
    for node in nodes:
        field = node.path[2:]
        if node.path[:2] != _INPUT or not field or node.path in tested or _unknown_field(field, tools):
            continue
        if lacking := [tool for tool, schema in tools.items() if _may_lack({tool: schema}, field)]:
            tested.add(node.path)
            message = f"a call of `{lacking[0]}` may have no `{dotted(field)}`, and would then be refused"
            owner = "quota" if expression.place.key[0] == "quotas" else "rule"
            help = f"test has({dotted(node.path)}) first, or narrow the {owner}'s `tools`"
            yield expression.finding(node, "unguarded-field", message, help, "warning")


def _may_lack(tool: Schemas, path: Sequence[str]) -> bool:
    """A default is filled in, unless it is null. Of a union, the rule may have picked the branch that has it."""
    name, owners = path[-1], [shape for shape in _shapes(path[:-1], tool) if "properties" in shape]
    return bool(owners) and not any(
        name in _part(owner, "required", list) or _field(owner, name).get("default") is not None for owner in owners
    )


def _matching(patterns: Sequence[str], schemas: Schemas) -> Schemas:
    patterns = patterns or ["*"]
    return {name: schema for name, schema in schemas.items() if any(globs.matches(glob, name) for glob in patterns)}


def _unknown_field(path: Sequence[str], tools: Schemas) -> tuple[str, str] | None:
    """A message and a way out, if the last part of `path` is the first that none of the tools' inputs can hold."""
    parents = _shapes(path[:-1], tools)
    known = dict.fromkeys(name for parent in parents for name in _part(parent, "properties", dict))
    if not parents or path[-1] in known or any(map(_is_open, parents)):
        return None
    owner = f"`{next(iter(tools))}` has no" if len(tools) == 1 else "none of these tools has the"
    help = suggest(path[-1], known, "" if known else "remove it: there are no fields here")
    return f"{owner} input field `{'.'.join(path)}`", help


def _shapes(path: Sequence[str], tools: Schemas) -> list[Schema]:
    """The plain schemas that the input at `path` may have to fit, in any of the tools."""
    found = []
    for root in (schema or {} for schema in tools.values()):
        shapes = list(_options(root, root))
        for name in path:
            owners = [shape for shape in shapes if name in _part(shape, "properties", dict) or _is_open(shape)]
            shapes = [shape for owner in owners for shape in _options(_field(owner, name), root)]
        found += shapes
    return found


def _field(schema: Schema, name: str) -> Any:
    return _part(_part(schema, "properties", dict), name, dict)


def _types(schema: Schema) -> set[str]:
    return {_part(schema, "type", str), *map(str, _part(schema, "type", list))} - {""}


def _is_open(schema: Schema) -> bool:
    """A schema that lists its fields is taken at its word, unless it says that there are more."""
    if "properties" not in schema:
        return schema.get("type") not in _SCALARS
    return schema.get("additionalProperties", False) is not False or bool(schema.get("patternProperties"))


def _options(schema: Schema, root: Schema) -> Iterator[Schema]:
    """The plain schemas that a value may have to fit, through references and unions."""
    pending, seen = [schema], set()
    for node in pending:
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        branches = [branch for union in ("anyOf", "oneOf", "allOf") for branch in _part(node, union, list)]
        if reference := _part(node, "$ref", str):
            target = root
            for name in reference.split("/")[1:]:
                target = _part(target, name, dict)
            branches.append(target)
        if "properties" in node or not branches:
            yield node
        pending += branches


def _part(schema: Schema, key: str, kind: type) -> Any:
    value = schema.get(key)
    return value if isinstance(value, kind) else kind()
