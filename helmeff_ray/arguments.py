"""Messages are written with the command line's flags. A caller in Python gets the names of the arguments."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from helmeff_ray.errors import InputError

_NAMED_OTHERWISE = {"from": "from_runs", "column": "columns", "map": "mapping"}
_FLAG = re.compile(r"(?<![\w/=-])--(no-)?([a-z]+(?:-[a-z]+)*)(?![\w-])")
_COLUMN = re.compile(r"--column (\w+)=(HEADING)?")


def naming_arguments(verb: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(verb).parameters

    def argument(flag: re.Match[str]) -> str:
        name = _NAMED_OTHERWISE.get(flag[2], flag[2].replace("-", "_"))
        return name + "=False" * bool(flag[1]) if name in parameters else flag[0]

    @functools.wraps(verb)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return verb(*arguments, **keywords)
        except InputError as error:
            error.args = (_FLAG.sub(argument, _COLUMN.sub(r'columns={"\1": "\2"}', str(error))),)
            raise

    return call
