"""Check a policy against the definitions of the tools that it will govern."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from policyloop.core.schema import strict_problems
from policyloop.policy import Finding, Policy, globs
from policyloop.policy.draft import Draft
from policyloop.policy.expressions import Expression
from policyloop.policy.findings import suggest
from policyloop.policy.layers import DEFAULT
from policyloop.policy.source import Place, dotted

# Input schemas by tool name. A tool that the API defines has none.
Schemas = dict[str, dict[str, Any] | None]

_NAMED_TOOLS = re.compile(
    r"""(?:(?<![\w.])tool\.name|(?<![\w.])(?!context|params)\w+\.tool)\s*(?:[=!]=\s*("[^"]*"|'[^']*')|in\s*(\[[^]]*\]))"""
)
_GUARD = re.compile(r"\bhas\s*\(|\bin\s+call\.input|\btool\.(name|effect)|\.\?|\[\?")


def schemas_of(definitions: Any) -> Schemas:
    """Read a list of API or MCP tool definitions, or an object that has one as `tools`. Raises `ValueError`."""
    tools = definitions.get("tools", [definitions]) if isinstance(definitions, dict) else definitions
    if not isinstance(tools, list) or not tools:
        raise ValueError("expected a list of tool definitions")
    schemas: Schemas = {}
    for number, tool in enumerate(tools, 1):
        if isinstance(tool, dict) and tool.get("type") == "mcp_toolset":  # The API runs these, and they have no name.
            continue
        if not isinstance(tool, dict) or not isinstance(tool.get("name"), str):
            raise ValueError(f"tool {number} has no name")
        schemas[tool["name"]] = schema = tool.get("input_schema", tool.get("inputSchema"))
        if not isinstance(schema, dict | None):
            raise ValueError(f"the input schema of {tool['name']} is not an object")
    return schemas


def tool_findings(draft: Draft, policy: Policy, schemas: Schemas) -> Iterator[Finding]:
    live = {rule.place for rule in policy.rules}
    disabled = {name for layer in draft.layers for name in layer.data.get("disable", ())}
    for layer in draft.layers:
        for pattern, setting in layer.settings("tools").items():
            yield from _check_name(pattern, setting.place, schemas, on_key=True)
        for index, rule in enumerate(layer.data.get("rules", ())):
            place = layer.source.at("rules", index)
            if place in live or rule.get("id") not in disabled:
                for position, pattern in enumerate(rule.get("tools", ())):
                    yield from _check_name(pattern, place.at("tools", position), schemas)
    for pattern, settings in policy.patterns.items():
        for setting in filter(None, map(settings.get, ("fingerprint.ignore", "fingerprint.only"))):
            for index, path in enumerate(setting.value):
                if unknown := _unknown_field(path.split("."), _matching([pattern], schemas)):
                    yield setting.place.at(index).finding("unknown-input-field", *unknown[1:])
    for expression in draft.expressions.compiled:
        yield from _check_expression(expression, schemas)
    for name, schema in schemas.items():
        if schema is not None:
            yield from _check_settings(name, schema, policy, list(draft.layers)[-1].source.at("tools"))


def _check_name(pattern: str, place: Place, schemas: Schemas, **where: Any) -> Iterator[Finding]:
    if not _matching([pattern], schemas):
        message = f"no tool {'matches' if globs.is_glob(pattern) else 'is called'} `{pattern}`"
        yield place.finding("unknown-tool", message, suggest(pattern, schemas), **where)


def _check_settings(name: str, schema: dict[str, Any], policy: Policy, tools_table: Place) -> Iterator[Finding]:
    matching = (settings for pattern, settings in policy.patterns.items() if globs.matches(pattern, name))
    if all(settings["effect"].place.file == DEFAULT for settings in matching if "effect" in settings):
        message = f"`{name}` has no declared effect, so it counts as a write and is not retried"
        help = f'under [{dotted(("tools", name))}], set effect to "read", "idempotent" or "write"'
        yield tools_table.at(name).finding("undeclared-effect", message, help, severity="warning", on_key=True)
    strict = policy.tool(name).settings.get("strict")
    if not strict or not strict.value:
        return
    for problem in strict_problems(schema):
        message = f"strict mode would refuse the schema of `{name}`: {problem}"
        help = "change the schema, or drop `strict`; a run loosens what it safely can, and otherwise does not start"
        yield strict.place.finding("strict-schema", message, help, severity="warning")


def _check_expression(expression: Expression, schemas: Schemas) -> Iterator[Finding]:
    source, place, tools = expression.program.source, expression.place, _matching(expression.tools, schemas)
    for named in _NAMED_TOOLS.finditer(source):
        for name in re.compile(r"""["']([\w.-]+)["']""").finditer(source, *named.span(named.lastindex or 0)):
            yield from _check_name(name[1], place, schemas, within=(expression.offset + name.start(1), len(name[1])))
    unguarded = _decides_calls(place) and not _GUARD.search(source)
    for reference in expression.program.references:
        if reference.path[:2] != ("call", "input") or not (path := reference.path[2:]):
            continue
        depth, *unknown = _unknown_field(path, tools) or (0,)
        within = (expression.offset + reference.offsets[2 + depth], len(str(path[depth])))
        if unknown:
            yield place.finding("unknown-input-field", *unknown, within=within)
        elif unguarded and (lacking := [tool for tool, schema in tools.items() if _may_lack(schema or {}, path[0])]):
            message = f"a call of `{lacking[0]}` may have no `{path[0]}`, and would then be refused"
            help = f"test has(call.input.{path[0]}) first, or narrow the rule's `tools`"
            yield place.finding("unguarded-field", message, help, severity="warning", within=within)


def _decides_calls(place: Place) -> bool:
    return place.key[0] == "rules" and place.source.data["rules"][place.key[1]].get("on") == "tool_call"


def _may_lack(schema: dict[str, Any], name: str) -> bool:
    if "properties" not in schema or name in _part(schema, "required", list):
        return False
    return "default" not in _part(_part(schema, "properties", dict), name, dict)


def _matching(patterns: Sequence[str], schemas: Schemas) -> Schemas:
    patterns = patterns or ["*"]
    return {name: schema for name, schema in schemas.items() if any(globs.matches(glob, name) for glob in patterns)}


def _unknown_field(path: Sequence[Any], tools: Schemas) -> tuple[int, str, str] | None:
    """The index of the first part of `path` that none of the tools' inputs can hold, with a message and a way out."""
    nodes = [(schema or {}, schema or {}) for schema in tools.values()]
    for depth, name in enumerate(path):
        options = [(option, root) for node, root in nodes for option in _options(node, root)]
        options = [(option, root) for option, root in options if option.get("type") != "null"]
        if not isinstance(name, str) or not options or any(_is_open(option) for option, _ in options):
            return None
        tables = [(_part(option, "properties", dict), root) for option, root in options]
        nodes = [(_part(table, name, dict), root) for table, root in tables if name in table]
        if not nodes:
            owner = f"`{next(iter(tools))}` has no" if len(tools) == 1 else "none of these tools has the"
            known = dict.fromkeys(key for table, _ in tables for key in table)
            help = suggest(name, known) if known else "remove it: there are no fields here"
            return depth, f"{owner} input field `{'.'.join(path[: depth + 1])}`", help
    return None


def _is_open(schema: dict[str, Any]) -> bool:
    """A schema that lists its fields is taken at its word, unless it says that there are more."""
    return "properties" not in schema or bool(
        schema.get("additionalProperties", False) is not False or schema.get("patternProperties")
    )


def _options(schema: dict[str, Any], root: dict[str, Any]) -> Iterator[dict[str, Any]]:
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


def _part(schema: dict[str, Any], key: str, kind: type) -> Any:
    value = schema.get(key)
    return value if isinstance(value, kind) else kind()
