"""Turns what a tool returns into a result's content: all of its data, or a note that names what could not be shown.

The tool has done its work, so nothing here raises. Libraries are known by their names, since none may be imported.
"""

import dataclasses
import json
import marshal
import math
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sized
from contextlib import aclosing, suppress
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from itertools import islice
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from policyloop.checks.content import Content
from policyloop.loop.plain import plain

MAX_LAZY_ITEMS = 1_000_000  # of an iterable in a result, which may have no end

_SCALARS = {str, int, bool, type(None)}
_COMMON = {date, datetime, Decimal, UUID}  # taken first, for speed
_TEXTS = ("collections.UserString", "django.Promise", "django.File")  # iterable, and yet each stands for a text
# Methods that give all of a value's data: those of polars, Arrow and PyTorch, and those that users write.
_EXPORTS = ("to_dicts", "to_pylist", "tolist", "to_list", "to_dict", "as_dict")
NO_OUTPUT = "(no output)"
_TEXT_KEYS = {"type", "text", "cache_control", "citations"}


def value_text(value: Any) -> str:
    """Bytes as their text, and any other value as JSON."""
    if isinstance(value, bytes | bytearray | memoryview):
        return _decoded(value)
    with suppress(TypeError, ValueError, RecursionError):
        # The quick way, for built-in types only: the encoder would take a named tuple for a list, and drop its names.
        marshal.dumps(value)
        return json.dumps(value, ensure_ascii=False)
    try:
        return json.dumps(_Reader().data(value), ensure_ascii=False)
    except (ValueError, RecursionError) as error:
        return _not_shown(value, error)


def first_items(items: Iterable[Any]) -> list[Any]:
    """A note takes the place of those past the limit, which are not read."""
    return _with_rest_noted(list(islice(items, MAX_LAZY_ITEMS + 1)), items)


async def afirst_items(items: AsyncGenerator[Any, Any]) -> list[Any]:
    taken = []
    async with aclosing(items):
        async for item in items:
            taken.append(item)
            if len(taken) > MAX_LAZY_ITEMS:
                break
    return _with_rest_noted(taken, items)


def _with_rest_noted(taken: list[Any], source: object) -> list[Any]:
    if len(taken) > MAX_LAZY_ITEMS:
        taken[-1] = f"(the rest of this {type(source).__name__} is not shown)"
    return taken


class _Reader:
    def __init__(self) -> None:
        self._path: set[int] = set()  # the values that hold the one being read
        self._followed: set[int] = set()  # the mapped objects whose relationships have been shown

    def data(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if type(value) in _COMMON:
            return to_jsonable_python(value)
        if isinstance(value, float):
            return None if math.isnan(value) else value
        if id(value) in self._path:
            return f"(the {type(value).__name__} that holds this)"
        self._path.add(id(value))
        try:
            return self._read(value)
        except RecursionError:
            raise
        except Exception as error:  # such as an object whose database session has closed
            return _not_shown(value, error)
        finally:
            self._path.discard(id(value))

    def _read(self, value: Any) -> Any:
        kind = type(value)
        if kind is dict:
            return self._record(value.items())
        if kind in (list, tuple, set, frozenset):
            return list(map(self.data, value))
        if isinstance(value, Enum):
            return self.data(value.value)
        if isinstance(value, bytes | bytearray | memoryview):
            return _decoded(value)
        if _is_of(value, "pandas.NaTType", "pandas.NAType"):
            return None
        if isinstance(value, date):  # a subclass, such as that of pandas
            return to_jsonable_python(value)
        if _is_of(value, "numpy.ndarray", "numpy.generic"):
            return self._array(value)
        if _is_of(value, "pandas.DataFrame"):
            return self._frame(value)
        if isinstance(value, str | int):
            return value
        if _is_of(value, *_TEXTS):
            return str(value)
        return self._object(value)

    def _object(self, value: Any) -> Any:
        kind = type(value)
        is_mapped = hasattr(kind, "__mapper__")
        if isinstance(value, BaseModel):
            if is_mapped:  # an expired SQLModel has no fields until they are read
                self._mapped_fields(value)
            return to_jsonable_python(value, fallback=self.data)
        if (fields := _fields(value)) is not None:
            return self._record(fields)
        for name in _EXPORTS:  # before a model's columns, since its own export may leave a secret out
            if hasattr(kind, name):
                return self.data(getattr(value, name)())
        if is_mapped:
            return self._record(self._mapped_fields(value))
        if _is_of(value, "django.Model"):
            return self._record(_django_fields(value))
        if _is_of(value, "peewee.Model"):
            return self._record(value.__data__.items())
        if _has_items(value):
            return self._items(value)
        return to_jsonable_python(value, fallback=_printed)  # dates, decimals, paths and the like

    def _items(self, value: Iterable[Any]) -> list[Any]:
        # Each is read as it comes, since an iterator may reuse one object for all.
        return _with_rest_noted(list(map(self.data, islice(value, MAX_LAZY_ITEMS + 1))), value)

    def _record(self, fields: Iterable[tuple[Any, Any]]) -> Any:
        """An object or, if two fields share a name, as two columns may, a list of pairs."""
        pairs = [(name if type(name) is str else self._key(name), self.data(value)) for name, value in fields]
        record = dict(pairs)
        return record if len(record) == len(pairs) else pairs

    def _key(self, name: Any) -> str:
        data = self.data(name)
        return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)

    def _array(self, array: Any) -> Any:
        if array.dtype.kind in "Mm":  # `tolist` would give a bare count of nanoseconds
            array = array.astype(str)
        if not array.dtype.names:
            return self.data(array.tolist())
        if array.ndim:
            return list(map(self.data, array))
        return self._record((name, array[name]) for name in array.dtype.names)

    def _frame(self, frame: Any) -> Any:
        """A record for each row, with the index unless that only numbers the rows."""
        if type(frame.index).__name__ != "RangeIndex" or frame.index.name is not None:
            frame = frame.reset_index(allow_duplicates=True)
        names = [self._key(name) for name in frame.columns]
        return [self._record(zip(names, row, strict=True)) for row in frame.itertuples(index=False, name=None)]

    def _mapped_fields(self, value: Any) -> list[tuple[str, Any]]:
        """A SQLAlchemy object's columns, and those of its relationships that the tool has loaded."""
        mapper, loaded = type(value).__mapper__, vars(value)
        names = [each.key for each in mapper.column_attrs if each.key in loaded or not each.deferred]
        fields = [(name, getattr(value, name)) for name in names]
        if id(value) not in self._followed:  # or objects that refer to each other are shown over and over
            self._followed.add(id(value))
            related = [(each.key, loaded[each.key]) for each in mapper.relationships if each.key in loaded]
            fields += [(name, other) for name, other in related if id(other) not in self._path]
        return fields


def _is_of(value: object, *names: str) -> bool:
    """Whether a value is an instance of a class with one of these names, each as `package.Class`."""
    kind: type = type(value)
    return not _class_names(kind).isdisjoint(names)


@lru_cache(maxsize=1024)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__)


def _fields(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The fields of a value that is made to hold data. Other objects are not looked into, as they may hold secrets."""
    kind = type(value)
    if isinstance(value, Mapping) or _is_of(value, "pandas.Series"):
        return list(value.items())
    if hasattr(kind, "_fields") and hasattr(kind, "_asdict"):  # a named tuple, or a row of SQLAlchemy
        return zip(value._fields, value, strict=True)
    if _is_of(value, "sqlite3.Row"):
        return zip(value.keys(), value, strict=True)
    if isinstance(value, SimpleNamespace):
        return vars(value).items()
    if dataclasses.is_dataclass(kind):
        names = [each.name for each in dataclasses.fields(kind)]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [each.name for each in kind.__attrs_attrs__]
    elif hasattr(kind, "keys") and isinstance(value, Sized) and isinstance(value, Iterable):  # another driver's row
        return dict(value).items()
    else:
        return None
    return [(name, getattr(value, name)) for name in names]


def _django_fields(model: Any) -> list[tuple[str, Any]]:
    deferred = model.get_deferred_fields()
    names = [each.attname for each in model._meta.concrete_fields if each.attname not in deferred]
    return [(name, getattr(model, name)) for name in names]


def _has_items(value: Any) -> bool:
    """Not every iterable is a list: an HTTP response is not its chunks."""
    return isinstance(value, Iterable) and (isinstance(value, Sized | Iterator) or _is_of(value, "sqlalchemy.Query"))


def _decoded(value: bytes | bytearray | memoryview) -> str:
    data = bytes(value)
    try:
        return data.decode()
    except UnicodeDecodeError:
        if b"\0" in data:
            return f"(Not shown: {len(data)} bytes that are not text. The call itself succeeded.)"
        return data.decode(errors="backslashreplace")


def _printed(value: Any) -> str:
    """A value's own text, unless that is a mere label such as `<Order object at 0x7f3a>` or `<Response [200]>`."""
    text = str(value)
    is_label = text.startswith("<") and text.endswith(">") and (text == repr(value) or type(value).__name__ in text)
    return _not_shown(value) if is_label or _is_of(value, "polars.LazyFrame") else text


def _not_shown(value: Any, error: Exception | None = None) -> str:
    why = f"reading it raised {type(error).__name__}" if error else "it has no form as JSON"
    return (
        f"(Not shown: a value of type {type(value).__name__}, since {why}. The call itself succeeded."
        " The tool must return plain data in its place.)"
    )


def result_content(value: Any) -> Content:
    """What a tool returned, as a result's content. The tool has done its work, so no value is refused."""
    if isinstance(value, list | tuple) and value and all(map(_is_block, value)):
        with suppress(Exception):  # then they are no blocks, and are shown as data
            return [block for block in plain(value) if block["type"] != "text" or block["text"].strip()] or NO_OUTPUT
    text = value if value is None or isinstance(value, str) else value_text(value)
    return str.__str__(text) if text and not text.isspace() else NO_OUTPUT  # a subclass of str becomes plain


def _is_block(item: Any) -> bool:
    """Whether this is a content block, and not a record that merely has a `type`."""
    if not isinstance(item, dict) or not isinstance(kind := item.get("type"), str):
        return False
    if kind == "text":
        return isinstance(item.get("text"), str) and item.keys() <= _TEXT_KEYS
    if kind in ("image", "document"):
        return isinstance(item.get("source"), dict) and "type" in item["source"]
    if kind == "search_result":
        return {"source", "title"} <= item.keys() and isinstance(item.get("content"), list)
    return kind == "tool_reference" and "tool_name" in item
