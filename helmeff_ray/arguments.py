"""Messages are written with the command line's flags. A caller in Python gets the names of the arguments."""

import functools
import inspect
import json
import re
import shlex
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from helmeff_ray.errors import InputError

_NAMED_OTHERWISE = {"from": "from_runs", "column": "columns", "map": "mapping"}
_FLAG = re.compile(r"(?<![\w/=-])--(no-)?([a-z]+(?:-[a-z]+)*)(?![\w-])")
# The heading is one word of the shell, without the punctuation of the sentence after it.
_COLUMN = re.compile(r"""--column (\w+)=((?:'[^']*'|"'")+|[\w@%+=:,./-]*[\w@%/]|)""")
_IN_PYTHON = ContextVar("in_python", default=False)


def in_callers_words(message: str) -> str:
    """Its `--column` flags become arguments, if the verb was called from Python."""

    def argument(flag: re.Match[str]) -> str:
        return "columns=" + json.dumps({flag[1]: "".join(shlex.split(flag[2]))}, ensure_ascii=False)

    return _COLUMN.sub(argument, message) if _IN_PYTHON.get() else message


def naming_arguments(verb: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(verb).parameters

    def argument(flag: re.Match[str]) -> str:
        name = _NAMED_OTHERWISE.get(flag[2], flag[2].replace("-", "_"))
        return name + "=False" * bool(flag[1]) if name in parameters else flag[0]

    @functools.wraps(verb)
    def call(*arguments: Any, **keywords: Any) -> Any:
        outer = _IN_PYTHON.set(True)
        try:
            return verb(*arguments, **keywords)
        except InputError as error:
            error.args = (_FLAG.sub(argument, in_callers_words(str(error))),)
            raise
        finally:
            _IN_PYTHON.reset(outer)

    return call
