"""One request of the host's that the policy judges as a call, on its way to the server and back."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from policyloop.checks.content import Content, Json, is_blank, of_type
from policyloop.integrations.mcp.results import TOOL_CALL, as_tool_result
from policyloop.integrations.mcp.translation import content_of
from policyloop.integrations.mcp.upstream import Link, Upstream
from policyloop.loop.functions import CallContext

# isort: split
from mcp import MCPError, types

# Errors by which a server asks something of the host, such as a login, before it will act.
FOR_THE_HOST = (
    types.URL_ELICITATION_REQUIRED,
    types.MISSING_REQUIRED_CLIENT_CAPABILITY,
    types.UNSUPPORTED_PROTOCOL_VERSION,
)
# The parameters that are a call's input, where it is no tool's.
_INPUT = {"resources/read": ("uri",), "prompts/get": ("name", "arguments")}
_TASKS = "io.modelcontextprotocol/tasks"


class NotACall(BaseException):
    """Something is wanted of the host first. It gets `response`, and will make the request again."""

    def __init__(self, response: Json) -> None:
        self.response = response


@dataclass
class Exchange:
    """The executor runs it as it would a tool. It keeps what the server last answered."""

    upstream: Upstream
    method: str
    params: Json
    name: str  # by which the policy knows it
    schema: Json | None = None
    result: Json = field(default_factory=dict)  # in the form of a tool's
    texts: list[str] = field(default_factory=list)  # those of the result that the session was given
    error: types.ErrorData | None = None
    is_async: bool = True
    wants_context: bool = True

    @property
    def input(self) -> Any:
        if self.method != TOOL_CALL:
            return {key: self.params[key] for key in _INPUT[self.method] if self.params.get(key) is not None}
        arguments = self.params.get("arguments")
        return {} if arguments is None else arguments

    def forgo_task(self) -> None:
        """Have the server answer at once. A task's result is fetched by other requests, which no rule sees."""
        self.params.pop("task", None)
        with suppress(LookupError, TypeError):
            del self.params["_meta"][types.CLIENT_CAPABILITIES_META_KEY]["extensions"][_TASKS]

    async def invoke(self, input: Json, context: CallContext | None) -> Content:
        assert context
        self.result, self.texts, self.error = {}, [], None
        params = self._with_input(input)
        return await self.upstream.send(lambda link: self._request(link, params), context.deadline)

    def _with_input(self, input: Json) -> Json:
        if self.method == TOOL_CALL:
            return {**self.params, "arguments": input}
        keys = _INPUT[self.method]
        others = {key: value for key, value in self.params.items() if key not in keys}
        return others | {key: input[key] for key in keys if key in input}

    async def _request(self, link: Link, params: Json) -> Content:
        try:
            result = await link.request(self.method, params, schema=self.schema)
        except MCPError as error:
            if error.code in FOR_THE_HOST:
                raise NotACall({"error": error.error.model_dump(exclude_none=True)}) from None
            self.error = error.error
            raise
        if result.get("resultType") == "input_required":
            raise NotACall({"result": result})
        self.result = as_tool_result(self.method, result)
        # The host gets images as they came. The run has no use for them, and would keep them.
        blocks = [block for block in of_type("text", content_of(self.result)) if not is_blank(block)]
        self.texts = [block["text"] for block in blocks]
        return blocks or ""
