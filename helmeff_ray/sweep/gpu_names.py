"""GPUs' names, as NVML, Ray and Slurm sites spell them."""

import re
from dataclasses import dataclass

# 3g.40gb, or 1c.3g.40gb for a part of that slice's arithmetic.
_PROFILE = re.compile(r"(?<![a-z0-9])(?:([1-7])c[._-])?([1-7])g[._-]?(\d+)(?:gb?)?(?![a-z0-9])")
# 40GB, 40G, 40 GiB, a bare 40, or a virtual GPU's 20C or 4Q. A number of four digits is a model's.
_SIZE = re.compile(r"(?<![a-z0-9])(?:(\d{1,3})(?: ?gi?b|[gcq])|(\d{2,3}))(?![a-z0-9])")


@dataclass(frozen=True)
class Profile:
    """The profile of a MIG slice."""

    compute_units: int
    units: int
    gigabytes: int

    def __str__(self) -> str:
        part = f"{self.compute_units}c." if self.compute_units != self.units else ""
        return f"{part}{self.units}g.{self.gigabytes}gb"


@dataclass(frozen=True)
class GpuName:
    words: frozenset[str]
    # The memory sizes that the name states, other than the slice's own.
    gigabytes: frozenset[int]
    profile: Profile | None

    @property
    def is_slice(self) -> bool:
        return "mig" in self.words


def read_name(name: str) -> GpuName:
    text = re.sub(r"rtx(pro)?(?=\d)", r"rtx \1 ", name.lower())
    profile = None
    if found := _PROFILE.search(text):
        profile = Profile(int(found[1] or found[2]), int(found[2]), int(found[3]))
        text = _PROFILE.sub(" mig ", text)
    gigabytes = frozenset(int(with_unit or bare) for with_unit, bare in _SIZE.findall(text))
    return GpuName(frozenset(re.findall(r"[a-z0-9]+", _SIZE.sub(" ", text))), gigabytes, profile)
