"""Reads a tool's description and input schema off a typed function."""

import inspect
import json
import re
import typing
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Annotated, Any
from weakref import WeakKeyDictionary

import docstring_parser
import pydantic
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ErrorDetails

from policyloop.checks.classify import classify
from policyloop.checks.content import Json
from policyloop.checks.schema import MAX_VIOLATIONS
from policyloop.checks.schema_decimals import with_marks
from policyloop.checks.violation import Violation, as_text, field_path
from policyloop.loop.declaration import MARK

# They go into the schema, so the description need not repeat them.
_PARAMETER_DOCS = re.compile(r"^(?:(?:Args|Arguments|Parameters):|:(?:param|type) .*)(?:\n+[ \t]+.*)*\n*", re.MULTILINE)


@dataclass(frozen=True)
class CallContext:
    """Give a tool a parameter of this type to receive it. The parameter stays out of the tool's schema."""

    idempotency_key: str  # the same across attempts and resumes, until the call succeeds
    deadline: float  # when this attempt times out, by `time.monotonic()`
    context: Mapping[str, Any]
    deps: Any = field(repr=False)
    run_id: str
    call_id: str
    attempt: int


class Function:
    """All that is slow to work out about a function. It holds no reference to it, so that it can be cached weakly."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.bound = frozenset(fn.keywords if isinstance(fn, partial) else ())  # the host's to set, not the model's
        target = fn.func if isinstance(fn, partial) else fn
        inner = inspect.unwrap(target)
        if not (inspect.isroutine(inner) or inspect.isclass(inner)):
            inner = type(inner).__call__
        self.is_async = inspect.iscoroutinefunction(target) or inspect.iscoroutinefunction(type(target).__call__)
        text = inspect.getdoc(target) or ""
        self._doc = docstring_parser.parse(text)
        self.description = _PARAMETER_DOCS.sub("", text).strip()
        scope = {**getattr(inner, "__globals__", {}), **_classes_in(getattr(target, "__self__", target))}
        self._parameters: list[inspect.Parameter] = []
        self.context_parameter = ""
        for name, parameter in inspect.signature(fn).parameters.items():
            hint = _resolved(parameter.annotation, scope)
            if CallContext in (hint, *typing.get_args(hint)):
                self.context_parameter = name
            elif name not in self.bound and parameter.kind is not parameter.VAR_POSITIONAL:
                self._parameters.append(parameter.replace(annotation=hint))
        self._schema: Json | None = None

    def schema(self) -> Json:
        """Raises TypeError for a parameter that JSON cannot give."""
        if self._schema is None:
            described = {each.arg_name: each.description for each in self._doc.params if each.description}
            fields: dict[str, Any] = {}
            is_open = False
            for index, each in enumerate(self._parameters):
                if isinstance(each.annotation, str) or each.kind is each.POSITIONAL_ONLY:
                    raise TypeError(f"`{each}` must be a keyword parameter whose type is defined in its module")
                if each.kind is each.VAR_KEYWORD:
                    is_open = True
                else:  # under an alias, since a model reserves names such as `schema` and `_id`
                    default = ... if each.default is each.empty else each.default
                    fields[f"p{index}"] = Annotated[each.annotation, pydantic.Field(alias=each.name)], default
            try:
                config = pydantic.ConfigDict(extra="allow" if is_open else "forbid")
                self._model = pydantic.create_model("Input", __config__=config, **fields)
                schema = self._model.model_json_schema(schema_generator=_Untitled)
            except pydantic.PydanticUserError as error:
                raise TypeError(error.message.split(". ")[0]) from error
            for name, each_schema in schema["properties"].items():
                if name in described:
                    each_schema.setdefault("description", described[name])
            for node in (schema, *schema.get("$defs", {}).values()):
                node.pop("title", None)
                if "properties" in node:
                    node.setdefault("additionalProperties", False)
            # A default that is the function's own is left for it to apply: it may be a sentinel.
            self._fields = [
                (f"p{index}", each.name, not isinstance(each.default, pydantic.fields.FieldInfo))
                for index, each in enumerate(self._parameters)
                if each.kind is not each.VAR_KEYWORD
            ]
            self._schema = schema
        return self._schema

    def arguments(self, input: Json) -> Json:
        """A valid input with the types that the function declares: models, enums, UUIDs, dates."""
        parsed = self._model.model_validate_json(json.dumps(input))
        given = parsed.model_fields_set
        typed = {name: getattr(parsed, key) for key, name, own in self._fields if key in given or not own}
        return {**(parsed.model_extra or {}), **typed}

    def values(self, input: Json) -> Json:
        """An input with every default, and with its values read, so that two spellings of one compare equal."""
        self.schema()
        parsed: pydantic.BaseModel = self._model.model_validate_json(json.dumps(input))
        return parsed.model_dump(by_alias=True, warnings=False)

    def violations(self, input: Json) -> list[Violation]:
        """What the validators of the function's types say against an input. The function is not called."""
        return violations_in(lambda: self.arguments(input))


def call_violations(fn: Callable[..., Any], input: Json) -> list[Violation]:
    """As `Function.violations`, for a function that the SDK calls through `pydantic.validate_call`."""
    try:
        stand_in = pydantic.validate_call(wraps(fn)(lambda *arguments, **keywords: None))
    except (pydantic.PydanticUserError, NameError):  # a type that only the function's own scope knows
        return []
    return violations_in(lambda: stand_in(**input))


def violations_in(validate: Callable[[], object]) -> list[Violation]:
    try:
        validate()
    except pydantic.ValidationError as error:
        return [_violation(each) for each in error.errors()[:MAX_VIOLATIONS]]
    except Exception as error:  # a validator may raise anything
        fault = classify(error, 0)
        if not fault.transient:  # an outage says nothing about the input
            return [Violation("not_allowed", fault.field, expected=f"input that the tool accepts ({fault.message})")]
    return []


def _violation(error: ErrorDetails) -> Violation:
    value, expected = error["input"], f"a value that the tool accepts ({error['msg']})"
    return Violation("not_allowed", field_path(error["loc"]), as_text(value), expected, quoted=isinstance(value, str))


class _Untitled(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def decimal_schema(self, schema: Any) -> Json:
        return with_marks(super().decimal_schema(schema))

    # These two formats demand a UTC offset, which such a value seldom or never has.
    def time_schema(self, schema: Any) -> Json:
        return {"type": "string", "examples": ["09:30:00"]}

    def datetime_schema(self, schema: Any) -> Json:
        is_naive = schema.get("tz_constraint") == "naive"
        return {"type": "string", "examples": ["2030-01-31T09:30:00"]} if is_naive else super().datetime_schema(schema)


def _classes_in(owner: object) -> Json:
    return {
        name: value for kind in type(owner).__mro__[:-1] for name, value in vars(kind).items() if inspect.isclass(value)
    }


def _resolved(annotation: Any, scope: dict[str, Any]) -> Any:
    """One annotation at a time, so that a name which is imported only for type checking spoils no other."""
    if annotation is inspect.Parameter.empty:
        return Any
    holder = type("Holder", (), {"__annotations__": {"it": annotation}})
    try:
        return typing.get_type_hints(holder, scope, {"CallContext": CallContext}, include_extras=True)["it"]
    except Exception:  # it may be prose, or name what is not there
        return str(annotation)


_known: WeakKeyDictionary[Any, Function] = WeakKeyDictionary()
_by_source: dict[Hashable, Function] = {}
_MAX_SOURCES = 2048


def function_of(fn: Callable[..., Any]) -> Function:
    key = getattr(fn, "__func__", fn)
    with suppress(KeyError, TypeError):
        return _known[key]
    function = _shared_function(fn) or Function(fn)
    with suppress(TypeError):  # it cannot be hashed or weakly referenced
        _known[key] = function
    return function


def _shared_function(fn: Callable[..., Any]) -> Function | None:
    """A closure that is made anew for each request is read once, and then known by its source."""
    if not (inspect.isfunction(fn) and vars(fn).keys() <= {MARK}):
        return None
    try:
        source = (fn.__code__, fn.__doc__, repr((fn.__defaults__, fn.__kwdefaults__)), *fn.__annotations__.items())
        function = _by_source.get(source)
    except (TypeError, NameError):  # an annotation that cannot be hashed or evaluated
        return None
    if function is None:
        if len(_by_source) >= _MAX_SOURCES:
            _by_source.clear()
        function = _by_source[source] = Function(fn)
    return function
