"""A config is stored and printed, so it holds the reference `${oc.env:NAME}` to a secret and never its value."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl

from helmeff_ray.config.command_secrets import holds_secret, is_opaque_word, is_secret_option
from helmeff_ray.errors import InputError
from helmeff_ray.masking import OPAQUE, PROVIDER_KEY, environment_secrets, is_secret_name

_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_MENTION = re.compile(r"oc\.env:\s*['\"]?(\w+)['\"]?\s*(?:,([^$}]*))?")
# Under a model's entry, these reach a worker and nothing else, so a reference in them can wait until then.
_SENT_TO_WORKERS = ("engine", "body", "headers", "url", "serve")
_CREDENTIALS = re.compile(r"\b(Bearer|Basic) +[\w.~+/=-]{16,}")
_AUTHORIZATION = re.compile(r"(bearer|basic|token) +\S", re.IGNORECASE)
# The words of a list are read as one text, since a flag's value is the next word.
_WORD_BREAK = "\0"
_PLAIN_QUERY_NAME = re.compile(r"version|model|deployment|region|project", re.IGNORECASE)
_LONGEST_PLAIN_QUERY_VALUE = 15
# A shorter value may be a stand-in, such as "not-needed", and may occur anywhere by chance.
_TELLING_LENGTH = 12
_NO_STAND_IN = re.compile(rf".{{{_TELLING_LENGTH}}}|(?=.*\d)(?=.*[A-Za-z]).{{8}}")

Place = tuple[str, ...]


def _texts(tree: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from _texts(value, (*place, str(key)))
    elif isinstance(tree, list | tuple):
        yield place, _WORD_BREAK.join(str(word) if isinstance(word, str | int | float) else "" for word in tree)
        for value in tree:
            if isinstance(value, dict | list | tuple):
                yield from _texts(value, place)
    elif isinstance(tree, str):
        yield place, tree
    elif type(tree) is int and place and is_secret_option(place[-1], str(tree)):
        yield place, str(tree)


def _section(place: Place) -> str | None:
    """Which of a model's keys the place is under, if that is sent to workers."""
    match place:
        case ("model", _, "variants", _, section, *_) if section in _SENT_TO_WORKERS:
            return section
        case ("model", _, section, *_) if section in _SENT_TO_WORKERS:
            return section
    return None


def _is_secret_at(place: Place, text: str) -> bool:
    """Judges a value by its key and its form. A reference to a variable is not a secret."""
    section, literal = _section(place), without_references(text).replace(_WORD_BREAK, " ")
    if _CREDENTIALS.search(literal) or PROVIDER_KEY.search(literal):
        return True
    if section == "url":
        return any(_is_secret_parameter(name, value) for name, value in parse_qsl(literal.partition("?")[2]))
    if section == "headers" and _AUTHORIZATION.match(literal):
        return True
    if section and is_secret_name(place[-1]):
        return literal.strip().lower() not in ("", "bearer", "basic", "token", "{key}")
    if section and any(map(is_secret_name, place[place.index(section, 2) :])) and is_opaque_word(literal):
        return True
    # An engine's options become its server's flags.
    if section == "engine" and is_secret_option(place[-1], literal):
        return True
    return (section in ("serve", "engine") or place[0] == "slurm") and holds_secret(text.split(_WORD_BREAK))


def _is_secret_parameter(name: str, value: str) -> bool:
    if is_secret_name(name) or name.lower() == "code":
        return True
    is_long = len(value) > _LONGEST_PLAIN_QUERY_VALUE or bool(OPAQUE.search(value))
    return is_long and not _PLAIN_QUERY_NAME.search(name)


def _secret_variables(unresolved: Any) -> set[str]:
    names = set()
    for place, text in _texts(unresolved):
        for name, default in _MENTION.findall(text):
            value = os.environ.get(name)
            if not value:
                if is_secret_name(name) and OPAQUE.search(default):
                    raise InputError(f"{'.'.join(place)} holds a secret as the default of {name}. Export it instead.")
                continue
            in_place = re.sub(rf"\$\{{oc\.env:{name}\b[^}}]*\}}", value.replace("\\", r"\\"), text)
            # A whole URL must be read to be used, so one that holds a secret is refused instead.
            if _section(place) == "url" and "://" in value:
                continue
            is_opaque = _section(place) is not None and is_opaque_word(value)
            if is_secret_name(name) or is_opaque or _is_secret_at(place, in_place):
                names.add(name)
    return names


@contextlib.contextmanager
def secrets_as_references(unresolved: Any) -> Iterator[None]:
    """Inside it, a variable that holds a secret resolves to its own reference."""
    values = {name: os.environ[name] for name in _secret_variables(unresolved)}
    os.environ.update({name: reference_to(name) for name in values})
    try:
        yield
    finally:
        os.environ.update(values)


def reference_to(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def without_references(text: str) -> str:
    return _REFERENCE.sub("", text)


def refuse_secrets(resolved: Any) -> None:
    """Raises InputError for a secret in the config, without repeating its value."""
    named = [os.environ.get(name, "").strip() for name in key_variables(resolved)]
    known = [value for value in [*environment_secrets(), *named] if _NO_STAND_IN.match(value)]
    for place, text in _texts(resolved):
        if place[0] == "model" and _section(place) is None and is_secret_name(place[-1].removesuffix("_env")):
            continue  # Validation has a clearer message for key_env, and for a key that a model does not have.
        literal = without_references(text)
        misplaced = literal != text and _section(place) is None
        if misplaced or _is_secret_at(place, text) or any(value in literal for value in known):
            raise InputError(f"{'.'.join(place)} holds a secret, which would be stored with the run. {_advice(place)}")


def _advice(place: Place) -> str:
    section, reference = _section(place), f"'{reference_to('NAME')}', in single quotes"
    if section == "headers":
        return f"Put it in a variable, and use key_env with key_header={place[-1]}, or write {reference}."
    if section == "engine":
        return f"Leave it out and set HF_TOKEN; or put it in another variable, and write {reference}."
    if section == "serve":
        return f"The server inherits the environment, and gets its own key as {{key}}; or write {reference}."
    if section:
        return f"Put it in a variable, and name that in key_env, or write {reference}."
    if place[0] == "slurm":
        return "Export it before `submit`: the job inherits the environment, and a setup line can say $NAME."
    return f"A secret can be used only under a model's {', '.join(_SENT_TO_WORKERS)}."


def key_variables(config: Any) -> set[str]:
    """The variables that a config names in `key_env`."""
    return {name for place, name in _texts(config) if place[-1] == "key_env"}


def referenced_secrets(tree: Any) -> dict[str, str]:
    """The value of each variable that a reference names."""
    names = {name for _, text in _texts(tree) for name in _REFERENCE.findall(text)}
    values = {name: os.environ[name].strip() for name in names if name in os.environ}
    for name, value in values.items():
        if not value.isprintable():
            raise InputError(f"{name} holds characters that no key has. Copy it again.")
    return values


def _with_texts(tree: Any, replacements: dict[str, str]) -> Any:
    if isinstance(tree, str):
        for old, new in replacements.items():
            tree = tree.replace(old, new)
        return tree
    if isinstance(tree, dict):
        return {key: _with_texts(value, replacements) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_with_texts(value, replacements) for value in tree]
    return tree


def revealed(tree: Any, secrets: dict[str, str]) -> Any:
    return _with_texts(tree, {reference_to(name): value for name, value in secrets.items()})


def concealed(tree: Any, secrets: dict[str, str]) -> Any:
    """Hide the secrets that an engine or an earlier release wrote down. A short value could be any text, and stays."""
    telling = {name: value for name, value in secrets.items() if len(value) >= _TELLING_LENGTH // 2}
    return _with_texts(tree, {value: reference_to(name) for name, value in telling.items()})
