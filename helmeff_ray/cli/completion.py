"""Shell completion, installed as Hydra's is: eval "$(helmeff -sc install=bash)"."""

import argparse
import os
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from helmeff_ray.errors import InputError
from helmeff_ray.resources import config_groups

_BASH = """_helmeff() {
    local word="${COMP_LINE:0:COMP_POINT}"
    mapfile -t COMPREPLY < <(COMP_LINE="$word" "$1" -sc query=bash)
    # Bash takes = for the end of a word, and completes only what follows it.
    [[ "${word##* }" == *=* ]] && COMPREPLY=("${COMPREPLY[@]#*=}")
    [[ "${COMPREPLY[0]}" == *[.=] ]] && compopt -o nospace 2>/dev/null
    return 0
}
complete -o default -F _helmeff helmeff"""
_SCRIPTS = {
    "install=bash": _BASH,
    "uninstall=bash": "complete -r helmeff",
    "install=fish": "complete -c helmeff -a '(env COMP_LINE=(commandline -cp) helmeff -sc query=fish)'",
    "uninstall=fish": "complete -e -c helmeff",
}


def completion(request: str, verbs: Mapping[str, argparse.ArgumentParser]) -> str:
    if request.startswith("query="):
        _, *words = os.environ.get("COMP_LINE", "helmeff ").split(" ")
        *before, begun = words or [""]
        return "\n".join(sorted({word for word in _candidates(before, begun, verbs) if word.startswith(begun)}))
    if request not in _SCRIPTS:
        raise InputError(f"--shell-completion takes one of: {', '.join(_SCRIPTS)}. In zsh, use bashcompinit.")
    return _SCRIPTS[request]


def _candidates(before: list[str], begun: str, verbs: Mapping[str, argparse.ArgumentParser]) -> Iterator[str]:
    if not before:
        yield from verbs
    verb = verbs.get(before[0] if before else "", verbs["run"])
    if begun.startswith("-"):
        yield from (flag for action in verb._actions for flag in action.option_strings)
    elif any(action.dest == "words" for action in verb._actions):
        plus, key = "+" * begun.startswith("+"), begun.lstrip("+")
        groups = config_groups()
        group, equals, _ = key.partition("=")
        if equals:
            names = groups.get("provider" if group.endswith(".provider") else group, [])
            yield from (f"{plus}{group}={name}" for name in names)
        else:
            yield from (f"{plus}{name}=" for name in groups if name != "provider")
            yield from (plus + name for name in _keys_beside(key))


def _keys_beside(key: str) -> Iterator[str]:
    from helmeff_ray.config.schema import Config
    from helmeff_ray.config.validate import sections_in

    *path, _ = key.split(".")
    section: Any = Config
    parts = iter(path)
    for part in parts:
        annotation = section.model_fields[part].annotation if part in section.model_fields else None
        section = next(sections_in(annotation), None)
        if section is None or (typing.get_origin(annotation) is dict and next(parts, None) is None):
            return
    for name, field in section.model_fields.items():
        yield ".".join([*path, name]) + ("." if next(sections_in(field.annotation), None) else "=")
