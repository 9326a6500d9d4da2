"""Split the command line's overrides into choices of config files, values for keys and HELM's run specs."""

import itertools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from helmeff_ray.config.command_secrets import holds_secret
from helmeff_ray.config.fields import MAX_AXIS_VALUES
from helmeff_ray.errors import InputError, suggest

# The values of these keys stay text as typed: a path may hold a comma, and 007 is not 7.
_TEXT_KEYS = re.compile(
    r"run_dir|load\.(workload|columns\.\w+)|cluster\.address|slurm\.(account|partition|qos|constraint|time|python|image)"
    r"|score\.(helm_python|data_dir)"
    r"|model\.[^.]+\.(variants\.[^.]+\.)?(id|tokenizer|url|source|target|helm_name|headers\.[^.]+)"
)
_MAY_HOLD_SECRETS = {"serve", "engine", "headers", "body"}
_QUOTED = re.compile(r"""(['"]).*\1""", re.DOTALL)
PREFIX = "synthetic_efficiency:"
_AXES = {"num_prompt_tokens": "prompt_tokens", "num_output_tokens": "output_tokens"}
_DEFAULT_SWEEP = {
    "prompt_tokens": [1, 256, 512, 1024, 1536],
    "output_tokens": [1, 2, 4, 8, 16, 32, 64],
}


@dataclass
class Overrides:
    choices: dict[str, list[str]] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    removals: list[str] = field(default_factory=list)
    run_specs: list[str] = field(default_factory=list)


def is_text_key(key: str) -> bool:
    return _TEXT_KEYS.fullmatch(key) is not None


def split_overrides(overrides: Iterable[str], groups: Collection[str]) -> Overrides:
    split = Overrides()
    for word in overrides:
        key, equals, text = word.lstrip("+").partition("=")
        if word.startswith(PREFIX):
            split.run_specs.append(word)
        elif key.startswith("~"):
            split.removals.append(key[1:])
        elif not equals or not re.fullmatch(r"[\w+-]+(\.[\w+-]+)*", key):
            raise InputError(f"Cannot read {word!r}: settings look like key=value or +sweep=NAME.")
        elif key in groups and not text.startswith("{"):
            names = [name.strip().strip("'\"") for name in text.removeprefix("[").removesuffix("]").split(",")]
            if not all(names) or (len(names) > 1 and key != "model"):
                raise InputError(f"{word}: name {'a model or a list of them' if key == 'model' else f'one {key}'}.")
            split.choices[key] = names
        elif is_text_key(key) and text != "null" and not _QUOTED.fullmatch(text):
            split.values[key] = text
        elif key.endswith(".serve") and re.fullmatch(r"\[[^'\"]*\]", text):  # Hydra cannot read a bare {port}.
            split.values[key] = [word.strip() for word in text[1:-1].split(",")]
        else:
            split.values[key] = parse_value(key, text)
    return split


def parse_value(key: str, text: str) -> Any:
    """Hydra's grammar, with a,b and range(a,b) read as lists, and what it cannot lex as plain text."""
    try:
        (override,) = OverridesParser.create().parse_overrides([f"key={text}"])
        if not override.is_sweep_override():
            return override.value()
        # One more than the limit, so that a huge range is refused without being built.
        return list(itertools.islice(override.sweep_iterator(), MAX_AXIS_VALUES + 1))
    except HydraException as error:
        if not text.startswith(("[", "{")) or re.fullmatch(r"\[[\da-fA-F:]+\]:\d+", text):
            return text
        if re.fullmatch(r"\[[^][{}]*\]", text):
            return [parse_value(key, item.strip()) for item in text[1:-1].split(",")]
        shown = "" if _MAY_HOLD_SECRETS & set(key.split(".")) or holds_secret([text]) else f": {text}"
        raise InputError(f"Cannot read the value of {key}{shown}. Check its brackets and quotes.") from error


def read_run_specs(specs: list[str]) -> tuple[dict[str, Any], str | None]:
    """The grid of all their cells, and their tokenizer. `random` only tells HELM's repeats apart."""
    blocks, tokenizers = [], set()
    for spec in specs:
        options = dict(option.partition("=")[::2] for option in spec.removeprefix(PREFIX).split(","))
        for name in options.keys() - {*_AXES, "tokenizer", "random"}:
            advice = (
                "Choose models with an override of their own, model=NAME."
                if "model" in name
                else suggest(name, [*_AXES, "tokenizer"])
            )
            raise InputError(f"{spec}: cannot use {name!r}. {advice}")
        block: dict[str, Any] = {}
        for name, axis in _AXES.items():
            value = options.get(name, "")
            if not (value.isdecimal() or value == "default_sweep"):
                raise InputError(f"{spec}: {name} takes a whole number, or default_sweep.")
            block[axis] = int(value) if value.isdecimal() else _DEFAULT_SWEEP[axis]
        blocks.append(block)
        tokenizers.add(options.get("tokenizer", "default"))
    if len(tokenizers) > 1:
        raise InputError("The run specs of one sweep must name the same tokenizer.")
    return blocks[0] | {"extra": blocks[1:]}, next(iter(tokenizers - {"default"}), None)
