"""Turn pydantic's findings into a few lines that name each key and its mistake."""

import re
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from helmeff_ray.config.schema import Config, KnownBackends, Model
from helmeff_ray.errors import InputError, suggest

_MOST_LINES = 6
_VARIANT = re.compile(r"\.variants\.[^.]+")


def validate(tree: dict[str, Any], backends: KnownBackends) -> Config:
    models = tree.get("model")
    if not models:
        raise InputError("This sweep has no model. Add model=NAME, or model=owner/name for one on the hub.")
    if isinstance(models, dict):
        stray = [key for key, entry in models.items() if key in Model.model_fields and not isinstance(entry, dict)]
        if stray:
            raise InputError(
                f"model.{stray[0]} lacks the model's name: write model.NAME.{stray[0]}. "
                "In a model file, put the settings under one top-level key, the name."
            )
    try:
        return Config.model_validate(tree, context=backends)
    except ValidationError as error:
        lines = list(dict.fromkeys(_line(detail) for detail in error.errors()))
        # A mistake in an entry is in each of its variants too.
        lines = [line for line in lines if ".variants." not in line or _VARIANT.sub("", line) not in lines]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"…and {len(lines) - _MOST_LINES} more."]
        raise InputError("\n".join(lines)) from error


def _line(detail: ErrorDetails) -> str:
    path = [str(part) for part in detail["loc"] if not isinstance(part, int) and part != "[key]"]
    key = ".".join(path)
    if detail["type"] == "extra_forbidden":
        return f"Unknown key {key}. {suggest(path[-1], _keys_under(path[:-1]))}"
    if detail["type"] == "missing":
        return f"{key} is missing."
    if detail["type"] == "value_error":
        return f"{key}: {detail['ctx']['error']}".removeprefix(": ")
    if {"headers", "url", "key_env"} & set(path):  # The value may be a secret.
        return f"{key}: {detail['msg'].removeprefix('Input ')}."
    if detail["type"] in ("model_type", "dict_type"):
        return f"{key} holds keys, and cannot be {detail['input']!r:.60}."
    return f"{key}: {detail['msg'].removeprefix('Input ')}, not {detail['input']!r:.60}."


def _keys_under(path: list[str]) -> list[str]:
    section: type[BaseModel] = Config
    parts = iter(path)
    for part in parts:
        annotation = section.model_fields[part].annotation
        if typing.get_origin(annotation) is dict:
            next(parts)  # the entry's own name
        section = next(sections_in(annotation))
    return [*section.model_fields, *(["like"] if section is Model else [])]


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from sections_in(argument)
