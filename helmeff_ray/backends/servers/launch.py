"""What a server's spec is told, and what it answers."""

import json
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from helmeff_ray.backends.protocol import Engine, Seat
from helmeff_ray.targets.target import Target

KEY_VARIABLE = "HELMEFF_SERVER_KEY"


@dataclass(frozen=True)
class Site:
    """Where one node's part of a server runs. Only the first node's answers requests."""

    target: Target
    seat: Seat
    host: str
    port: int
    node_rank: int
    # The model name that requests must use.
    model_name: str
    # For a spec with `packages`: the Python that has them, and their versions there.
    python: str = ""
    versions: dict[str, str] = field(default_factory=dict)


class Report(NamedTuple):
    """The settings and limits that a running server reports."""

    # These replace the `Engine.settings` that were expected.
    settings: dict[str, Any]
    # The fields of `ServerLimits`.
    limits: dict[str, int]
    warnings: list[str]


def _nothing_to_report(origin: str, key: str) -> Report:
    return Report({}, {}, [])


@dataclass(frozen=True)
class Launch:
    words: list[str]
    engine: Engine
    # The variables that must hold the key, beside KEY_VARIABLE. A command line would show it to the node's users.
    key_variables: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    # Asks the running server for its report, given its origin and API key.
    report: Callable[[str, str], Report] = _nothing_to_report


def launch_at(site: Site) -> Launch:
    assert site.target.served is not None
    launch: Callable[[Site], Launch] = pkgutil.resolve_name(site.target.served.spec.launch_path)
    return launch(site)


def as_flags(options: Mapping[str, Any]) -> list[str]:
    """max_num_seqs=8 becomes --max-num-seqs 8. False becomes --no-NAME."""
    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, dict):
            words += [f"--{flag}", json.dumps(value)]
        elif value is not None:
            words += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    return words
