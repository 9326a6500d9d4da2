"""Who answered: a provider may reroute a retired name, and a router spreads requests over providers."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

# What providers append to a model's name for one release of it. A bare "-5" or ".1" is another model.
_RELEASE = re.compile(
    r"""([-_@:](
        \d{4}-\d\d-\d\d | \d{8} | \d{6}     # 2024-08-06, 20250929, 250324
        | \d\d-\d{4} | \d\d-\d\d | \d{3,4}  # 08-2024, 05-20, 0613, 001
        | v\d+([.:]\d+)*                    # v2, v0.3, v1:0
        | latest
    ))*(\.gguf)?""",
    re.VERBOSE,
)
_ROUTED = " via "


@dataclass(frozen=True)
class Answerers:
    """The names in a target's replies. None stands for replies that gave no name."""

    # The one that answered most.
    main: str | None
    # Empty unless there are several names. Replies with no name may then be anybody's, and are among these.
    others: dict[str | None, int]

    @classmethod
    def of(cls, counts: Mapping[str | None, int]) -> "Answerers":
        named = Counter({name: count for name, count in counts.items() if name})
        if len(named) <= 1:
            return cls(next(iter(named), None), {})
        main = min(named, key=lambda name: (-named[name], name))
        return cls(main, {name: count for name, count in Counter(counts).most_common() if name != main})


def same_model(asked: str, answered_by: str) -> bool:
    """Whether the names differ only in a path before them, a release after them, or letter case."""
    model, routed, _ = answered_by.partition(_ROUTED)
    if not model.strip() or (not routed and answered_by.startswith(_ROUTED.lstrip())):
        return True  # Only the provider was named.
    shorter, longer = sorted((_bare(asked), _bare(model)), key=len)
    return longer.startswith(shorter) and bool(_RELEASE.fullmatch(longer.removeprefix(shorter)))


def _bare(name: str) -> str:
    last_part = re.split(r"[/\\]", name.strip().rstrip("/"))[-1]
    return re.sub(r"[-:@]latest$", "", last_part.lower())
