"""How a function is declared, and how a call finds its overload."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from policyloop.cel.errors import CelError, LimitError, fault
from policyloop.cel.limits import CHARS_SCANNED_PER_STEP, STEPS_PER_ERROR, Frame, spend
from policyloop.cel.types import Type
from policyloop.cel.values import kind_of

Run = Callable[..., Any]

# Type parameters. Where one stands twice in a signature, the two types must be comparable.
A = Type("parameter", name="A")
B = Type("parameter", name="B")

SHORT_TEXT = 128


@dataclass(frozen=True, slots=True)
class Overload:
    parameters: tuple[Type, ...]
    result: Type
    run: Run
    metered: bool  # `run` takes the frame first, and pays for its own work
    doc: str = ""  # for the manual


class Shortcut(NamedTuple):
    """For a call whose second argument is constant: `run(first, operand)` gives the result and cannot fail."""

    classes: tuple[type, ...]  # of the first argument
    run: Run
    operand: object
    longest: int = SHORT_TEXT  # a longer string goes the metered way
    steps: int = 2


@dataclass(slots=True)
class Function:
    name: str
    overloads: list[Overload] = field(default_factory=list)
    shortcut: Callable[[Frame, Any], Shortcut | None] | None = None
    vet: Callable[[Frame, str], object] | None = None  # tries an argument whose text is known before any run
    vetted: slice = field(default_factory=lambda: slice(-1, None))  # which argument that is
    given: tuple[str, ...] = ()  # keys of the bindings, whose values `run` takes after the frame. Absent is None
    extra: tuple[str, str] | None = None  # a module that it needs, and the extra that installs it
    by_element: bool = False  # its overloads differ in a list's element type, so the checker picks one
    by_classes: dict[tuple[type, ...], Overload] = field(default_factory=dict)

    def resolve(self, frame: Frame, *arguments: object) -> Overload:
        """The overload for these values, which `by_classes` then remembers."""
        kinds = [type(each).__name__ if kind_of(each) == "struct" else kind_of(each) for each in arguments]
        for overload in self.overloads:
            if len(overload.parameters) == len(kinds) and all(map(_takes, overload.parameters, kinds)):
                self.by_classes[tuple(map(type, arguments))] = overload
                return overload
        spend(frame, STEPS_PER_ERROR * 3)
        raise self.refuse(kinds)

    def refuse(self, types: Sequence[object]) -> CelError:
        names = list(map(str, types))
        if self.name in ("==", "!=", "in"):
            help = (
                "these can never be equal" if self.name != "in" else "the right side must be a list or map of the left"
            )
        elif self.name in "+-*/" and {"int", "double"} == set(names):
            help = "convert one side with `double(x)` or `int(x)`"
        elif self.name in ("<", "<=", ">", ">="):
            help = 'give both sides one type, as with `double(x)` or `duration("30s")`'
        else:
            help = "it takes " + ", ".join(self.spell(overload.parameters) for overload in self.overloads)
        return fault("type-mismatch", f"cannot apply {self.spell(names)}", help)

    def spell(self, types: Sequence[object]) -> str:
        """A call as it is written, with types for arguments."""
        names = list(map(str, types))
        if self.name.startswith("."):
            return f"`{names[0]}{self.name}({', '.join(names[1:])})`"
        if self.name == "[]":
            return f"`{names[0]}[{names[1]}]`"
        if self.name[0].isalpha() and self.name != "in":
            return f"`{self.name}({', '.join(names)})`"
        return f"`{names[0]} {self.name} {names[1]}`" if len(names) == 2 else f"`{self.name}{names[0]}`"


def _takes(wanted: Type, kind: str) -> bool:
    return wanted.kind == "parameter" or kind == (wanted.name if wanted.kind == "struct" else wanted.kind)


FUNCTIONS: dict[str, Function] = {}


def declare(
    names: str, parameters: Sequence[Type], result: Type, run: Run, *, metered: bool = False, doc: str = ""
) -> None:
    """Add an overload under each name. A method's name starts with a dot, and its target is the first parameter."""
    for name in names.split():
        function = FUNCTIONS.setdefault(name, Function(name))
        function.overloads.append(Overload(tuple(parameters), result, run, metered, doc))


def costing(run: Run, steps: int = 4, chars_per_step: int = CHARS_SCANNED_PER_STEP) -> Run:
    """`run` as a metered function, which pays `steps` and for each character of its arguments."""

    def metered(frame: Frame, *arguments: Any) -> Any:
        chars = 0
        for argument in arguments:
            if isinstance(argument, (str, bytes)):
                chars += len(argument)
        spend(frame, 6 + steps + chars // chars_per_step)
        return run(*arguments)

    return metered


def succeeds(read: Run) -> Run:
    """A metered function that says whether `read`, another one, takes a value without an error."""

    def test(frame: Frame, value: object) -> bool:
        if not isinstance(value, str):
            return False
        try:
            read(frame, value)
        except LimitError:
            raise
        except CelError:
            spend(frame, STEPS_PER_ERROR)
            return False
        return True

    return test
