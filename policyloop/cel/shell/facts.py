"""What a rule sees of a command. The checker needs these types, so this module imports nothing of the reader."""

import re
from typing import Annotated

from policyloop.cel.types import Struct


class Redirect(Struct):
    operator: Annotated[str, "Such as `>`, `>>`, `<` or `<<`, without the number before it."]
    target: Annotated[str, "The word after the operator."]
    writes: Annotated[bool, "It opens the target for writing. False for `2>&1`."]

    def __init__(self, operator: str, target: str) -> None:
        self.operator, self.target = operator, target
        is_copy = operator == ">&" and re.fullmatch("[0-9]{1,9}-?|-", target)
        self.writes = ">" in operator and not is_copy


class Command(Struct):
    program: Annotated[str, 'The name without its folder: `rm` for `/bin/rm`. It is `""` for a redirect alone.']
    path: Annotated[str, "The name with its folder, if it was written with one."]
    args: Annotated[list[str], "The words after it, with quotes removed. An expansion stands as written: `$HOME/a`."]
    flags: Annotated[list[str], "The options before any `--`: `-rf` gives `-r` and `-f`, and `--a=b` gives `--a`."]
    operands: Annotated[list[str], "The other arguments. An option's value is one, if it is a word of its own."]
    dynamic: Annotated[bool, "An argument or a redirect depends on a variable, a substitution, a glob or input."]
    env: Annotated[list[str], "The assignments before it, such as `CI=1`."]
    redirects: Annotated[list[Redirect], "Its own, after those of the loops, groups and wrappers around it."]
    piped: Annotated[bool, "It comes after a `|`."]
