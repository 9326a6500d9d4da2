"""A resolved config, as `plan` shows it."""

from typing import Any

import yaml

from helmeff_ray.config.schema import Config

_NEVER_WRAP = 10**6


def as_text(config: Config) -> str:
    """Each model on one line, without the keys that it leaves alone."""
    lines = []
    for key, value in config.model_dump(mode="json", exclude={"prices"}, exclude_none=True).items():
        if key == "model":
            models = config.model_dump(mode="json", exclude_defaults=True)["model"]
            for entry in models.values():
                for variant in entry.get("variants", {}).values():
                    for shared in [key for key, value in variant.items() if entry.get(key) == value]:
                        del variant[shared]
            lines += ["model:", *(f"  {_line(name, entry)}" for name, entry in models.items())]
        elif value != {}:
            lines.append(_line(key, value))
    return "\n".join(lines) + "\n"


def _line(key: str, value: Any) -> str:
    in_braces = yaml.safe_dump({key: value}, sort_keys=False, default_flow_style=True, width=_NEVER_WRAP)
    return in_braces.strip().removeprefix("{").removesuffix("}")
