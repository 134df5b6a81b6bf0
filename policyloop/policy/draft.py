"""A policy while it is put together: its merged tables, the names it declares and uses, and the mistakes so far."""

from collections.abc import Collection
from typing import Any

from policyloop import cel
from policyloop.cel.spelling import closest, suggest
from policyloop.policy.context import ContextValue, type_name, widen
from policyloop.policy.expressions import Expressions
from policyloop.policy.layers import Layers
from policyloop.policy.model import Setting
from policyloop.policy.source import Place, dotted

NOUNS = {"hints": "hint", "retry": "retry class", "dlq": "target"}


class Draft:
    def __init__(self, layers: Layers) -> None:
        self.layers = layers
        self.findings = list(layers.findings)
        self.declared = {table: layers.declared(table) for table in NOUNS}
        self.used: set[tuple[str, str]] = set()
        self.hints = layers.merged("hints")
        self.params = self._params()
        self.context = {name: ContextValue(**setting.value) for name, setting in layers.merged("context").items()}
        types = {
            "params": {name: _type_of(value) for name, value in self.params.items()},
            "context": {name: value.cel_type for name, value in self.context.items()},
        }
        self.expressions = Expressions({table: self._record(table, types[table]) for table in types}, self.findings)

    def error(self, place: Place, name: str, message: str, help: str, *, on_key: bool = False) -> None:
        self.findings.append(place.finding(name, message, help, on_key=on_key))

    def require(self, place: Place, present: Collection[str], *names: str) -> bool:
        """Whether the table at `place` has all of `names`. One that is there but invalid is reported already."""
        for name in names:
            if name not in present and (*place.key, name) not in place.source.entries and self.layers.complete:
                self.error(place, "missing-key", f"`{name}` is missing", f"add `{name} = ...`", on_key=True)
        return all(name in present for name in names)

    def refer(self, table: str, name: str, place: Place) -> None:
        """Note a use of an entry of `hints`, `retry` or `dlq`, which must exist."""
        self.used.add((table, name))
        if name not in self.declared[table] and (table, name) != ("dlq", "default") and self.layers.complete:
            is_text = table == "hints" and " " in name
            define = "put the text under [hints], and its name here" if is_text else f"define {dotted((table, name))}"
            help = suggest(name, self.declared[table], define)
            self.error(place, f"unknown-{NOUNS[table].replace(' ', '-')}", f"there is no {NOUNS[table]} `{name}`", help)

    def classes(self, setting: Setting) -> Setting:
        """A list of retry classes' names, checked."""
        for index, name in enumerate(setting.value):
            self.refer("retry", name, setting.place.at(index))
        return Setting(tuple(setting.value), setting.place)

    def tables(self, table: str, *required: str) -> dict[str, dict[str, Setting]]:
        """The tables within `table`, each merged, but for those that lack a `required` key."""
        tables = {
            name: (entry.place, self.layers.merged(table, name)) for name, entry in self.layers.merged(table).items()
        }
        return {name: entry for name, (place, entry) in tables.items() if self.require(place, entry, *required)}

    def unused_params(self) -> dict[str, Place]:
        read = self.expressions.fields_read("params")
        return {name: place for name, place in self.layers.declared("params").items() if not read & {name, None}}

    def check_misspelt_params(self) -> None:
        """A misspelt threshold would leave the inherited one silently in force."""
        unused = self.unused_params()
        for layer in self.layers:
            own = layer.written("params")
            inherited = [name for parent in layer.ancestors for name in parent.written("params")]
            candidates = [name for name in inherited if name not in own]
            for name in own:
                if name in unused and name not in inherited and (meant := closest(name, candidates, cutoff=0.85)):
                    place = layer.source.at("params", name)
                    self.error(place, "unknown-key", "no expression reads it", f"did you mean `{meant}`?", on_key=True)

    def _params(self) -> dict[str, Any]:
        params: dict[str, Any] = {}
        for layer in self.layers:
            for name, setting in layer.settings("params").items():
                params[name] = self._overridden(params.get(name), setting.value, setting.place)
        return params

    def _overridden(self, old: Any, new: Any, place: Place) -> Any:
        if isinstance(old, dict) and isinstance(new, dict):
            return old | {name: self._overridden(old.get(name), value, place.at(name)) for name, value in new.items()}
        kinds = {type_name(old), type_name(new)}
        if old is not None and len(kinds) > 1 and kinds != {"int", "double"}:
            self.error(place, "bad-value", f"expected a value of type {type_name(old)}", "keep the inherited type")
            return old
        return widen(new, type_name(old))

    def _record(self, table: str, types: dict[str, cel.Type]) -> cel.Type:
        """What is invalid, or may be in a file that could not be read, is `dyn`: one mistake gives one finding."""
        if not self.layers.complete:
            return cel.DYN
        return cel.record(table, {name: types.get(name, cel.DYN) for name in self.layers.declared(table)})


def _type_of(value: Any) -> cel.Type:
    if not isinstance(value, list | dict):
        return cel.type_of(type(value))
    types = set(map(_type_of, value.values() if isinstance(value, dict) else value))
    item = types.pop() if len(types) == 1 else cel.DYN
    return cel.map_of(cel.STRING, item) if isinstance(value, dict) else cel.list_of(item)
