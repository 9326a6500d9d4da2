"""What a server's spec is told, and what it answers."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from helmeff_ray.backends.protocol import Engine, Seat
from helmeff_ray.sweep.target import Target

KEY_VARIABLE = "HELMEFF_SERVER_KEY"


@dataclass(frozen=True)
class Site:
    """Where one node's part of a server runs. Only the first node's answers requests."""

    target: Target
    seat: Seat
    host: str
    port: int
    node_rank: int
    # What requests call its model.
    model_name: str


@dataclass(frozen=True)
class Launch:
    words: list[str]
    engine: Engine
    # Those that must hold its key, beside KEY_VARIABLE. A command line would show it to every user of the node.
    key_variables: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    # The fields of `ServerLimits` that its flags set.
    limits: dict[str, int] = field(default_factory=dict)


def as_flags(options: Mapping[str, Any], negates: bool = True) -> list[str]:
    """max_num_seqs=8 becomes --max-num-seqs 8. False becomes --no-NAME, or nothing without `negates`."""
    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words += [f"--{flag}"] if value else [f"--no-{flag}"] * negates
        elif isinstance(value, dict):
            words += [f"--{flag}", json.dumps(value)]
        elif value is not None:
            words += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    return words
