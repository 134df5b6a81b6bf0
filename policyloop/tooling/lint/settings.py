"""Find the rules and settings that cannot act on the tools that they name."""

from collections.abc import Iterator

from policyloop.policy import Finding, Policy, globs
from policyloop.session import unenforceable
from policyloop.tooling.known_tools import KnownTools

# The API's names for its own tools. A user's function may have such a name too.
_SERVER_TOOLS = (
    "web_search",
    "web_fetch",
    "code_execution",
    "bash_code_execution",
    "text_editor_code_execution",
    "tool_search_tool_regex",
    "tool_search_tool_bm25",
)
_WAY_OUT = "keep it from the model with allow = false, or use `labels`, or a tool_result rule that labels or stops"


def server_tool_findings(policy: Policy, tools: KnownTools | None) -> Iterator[Finding]:
    """Without the real tools, a name is taken for the API's unless the policy gives that tool an effect."""
    guessed = [name for name in _SERVER_TOOLS if "effect" not in policy.patterns.get(name, {})]
    for name in sorted(tools.on_server) if tools else guessed:
        for part in unenforceable(policy, name):
            if tools:
                message = f"cannot act on `{name}`, which the API runs itself"
                yield part.place.finding("server-tool", message, _WAY_OUT, on_key=True)
            elif part.is_named:
                message = f"cannot act on `{name}`, if that is the tool which the API runs itself"
                help = f"{_WAY_OUT}; if it is your own, give it an `effect` under [tools.{name}]"
                yield part.place.finding("server-tool", message, help, severity="warning", on_key=True)


def idle_settings(policy: Policy) -> Iterator[Finding]:
    """A glob may cover reads and writes alike, so only a table with a tool's name is judged."""
    for name, settings in policy.patterns.items():
        if globs.is_glob(name) or not settings.keys() & {"once", "on_repeat"}:
            continue
        tool = policy.tool(name)
        help = f'set effect = "write" for `{name}`, or remove this'
        if "once" in settings and tool.once and tool.effect == "read":
            message = "holds no call back, since this tool is a read"
            yield settings["once"].place.finding("idle-setting", message, help, severity="warning", on_key=True)
        if "on_repeat" in settings and tool.on_repeat != "allow" and (tool.effect != "write" or tool.is_likely_read):
            what = "likely a read, by its name" if tool.is_likely_read else f'"{tool.effect}"'
            message = f"holds no call back, since this tool is {what}"
            yield settings["on_repeat"].place.finding("idle-setting", message, help, severity="warning", on_key=True)
