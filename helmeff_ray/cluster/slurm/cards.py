"""Which cards a job may be given, from the names in its request."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from helmeff_ray.targets.gpus import Gpu, datasheet

# In GB. Sites give both sizes the same bare name, which the datasheet reads as the larger.
_TWO_SIZES = {"A100": (40, 80), "V100": (16, 32)}
_SIZE_FEATURE = re.compile(r"(?:gpu|vram|hbm|gpu_?mem)?[-_:]?(\d+)(?:gb?)?", re.IGNORECASE)
_GROUP = re.compile(r"[(\[]([^][()]*)[)\]]")
_MOST_ALTERNATIVES = 256


class Card(NamedTuple):
    gpu: Gpu
    # A card with less memory that the same Slurm settings could also give the job.
    smaller: Gpu | None = None


def family(gpu: Gpu) -> str:
    return gpu.name.split()[0]


def _alternatives(constraint: str) -> list[list[str]]:
    """Each set of features that satisfies it: (a|b)&c gives [a, c] and [b, c]."""
    pending, found = [constraint], list[list[str]]()
    while pending and len(found) < _MOST_ALTERNATIVES:
        text = pending.pop()
        if group := _GROUP.search(text):
            pending += [text[: group.start()] + choice + text[group.end() :] for choice in group[1].split("|")]
        else:
            found += [re.split(r"[&,]", re.sub(r"\*\d+", "", choice)) for choice in text.split("|")]
    return found


def _card(names: Sequence[str], hints: Sequence[str]) -> Card | None:
    """The first known name gives the family. Any name or hint may give the size."""
    gpu = next(filter(None, map(datasheet, names)), None)
    if gpu is None or family(gpu) not in _TWO_SIZES:
        return Card(gpu) if gpu else None
    small, large = _TWO_SIZES[family(gpu)]
    for name in (*names, *hints):
        if (size := _SIZE_FEATURE.fullmatch(name)) and int(size[1]) in (small, large):
            name = f"{family(gpu)} {size[1]}GB"
        named = datasheet(name)
        if named is None or family(named) != family(gpu):
            continue
        if named.memory_gib <= small or re.search(rf"(?<!\d){large}(?!\d)", name):
            return Card(named)
    return Card(gpu, datasheet(f"{family(gpu)} {small}GB"))


def possible_cards(types: Sequence[str], constraint: str | None, hints: Sequence[str]) -> list[Card]:
    """The known ones. `hints` name no card of the job's, but may say which size it is."""
    features = _alternatives(constraint or "")
    cards = [_card([kind, *choice], hints) for kind in types or [""] for choice in features]
    return list(dict.fromkeys(filter(None, cards)))
