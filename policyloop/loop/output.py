"""A typed answer: the schema that the model is held to, and the check of what it wrote."""

import json
import re
from functools import lru_cache
from typing import Any

import pydantic

from policyloop.checks.content import Json
from policyloop.checks.schema import InputSchema
from policyloop.checks.violation import field_path
from policyloop.loop.definitions import as_strict
from policyloop.policy import PolicyError

_FENCED = re.compile(r"\s*```(?:json)?\s*\n(.*)```\s*", re.DOTALL)
_MAX_PROBLEMS = 20


class Output:
    def __init__(self, schema: Json, adapter: pydantic.TypeAdapter[Any] | None = None) -> None:
        """With no `adapter`, as when a run is resumed without its type, the answer is read as plain JSON."""
        self.schema = schema
        self.format = _format(schema)
        self._adapter = adapter

    @property
    def instruction(self) -> str:
        """What the model is told, if the API cannot hold it to the schema."""
        if self.format:
            return ""
        return f"Give your final answer as JSON alone, with no other text. Its schema is: {json.dumps(self.schema)}"

    def read(self, text: str) -> Any:
        """Raises ValueError, whose text tells the model what is wrong."""
        fenced = _FENCED.fullmatch(text)
        text = fenced[1] if fenced else text
        if self._adapter is None:
            value = json.loads(text)
            wrapped = {"type": "object", "properties": {"answer": self.schema}, "$defs": self.schema.get("$defs", {})}
            violations = InputSchema(wrapped).check({"answer": value})[1]
            if violations:
                raise ValueError("\n".join(f"- {each}" for each in violations))
            return value
        try:
            return self._adapter.validate_json(text)
        except pydantic.ValidationError as error:
            problems = error.errors()[:_MAX_PROBLEMS]
            lines = (f"- {field_path(each['loc']) or 'the answer'}: {each['msg']}" for each in problems)
            raise ValueError("\n".join(lines)) from None

    def problem(self, text: str) -> str:
        try:
            self.read(text)
        except Exception as error:  # the type's own validators may raise anything
            return str(error) or type(error).__name__
        return ""


def output_for(kind: Any) -> Output:
    try:
        return _cached(kind)
    except (pydantic.PydanticUserError, TypeError) as error:
        raise TypeError(f"output= must be a type that JSON can give, such as a pydantic model: {error}") from None


@lru_cache(maxsize=256)
def _cached(kind: Any) -> Output:
    adapter = pydantic.TypeAdapter(kind)
    return Output(adapter.json_schema(), adapter)


def _format(schema: Json) -> Json | None:
    if schema.get("type") != "object":
        return None
    try:
        return {"type": "json_schema", "schema": as_strict({"name": "output", "input_schema": schema})["input_schema"]}
    except PolicyError:
        return None
