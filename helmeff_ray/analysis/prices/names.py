"""Which entries of a price list are about a target."""

import re
from collections.abc import Iterable

from helmeff_ray.analysis.models.cost_model import CostModel
from helmeff_ray.sweep.gpus import datasheet

_MAKER = {"nvidia", "tesla"}
# The driver names these cards' form only where it is not SXM, as in "NVIDIA H100 80GB HBM3".
_SXM_UNLESS_NAMED = {"h100", "h200", "b200", "a100", "v100"}
_OTHER_FORMS = {"pcie", "nvl"}
# Each marks a card of that family with a power and a price of its own, even where its speed is the same.
_VARIANTS = _OTHER_FORMS | {"cnx", "dgxs", "fhhl", "ls"}


def _words(name: str) -> set[str]:
    name = re.sub(r"\b(\d+) ?(?:g|gb|gib)\b", r"\1gb", name.casefold().replace("_", " "))
    name = re.sub(r"\bsxm\d\b", "sxm", name)
    return set(re.findall(r"[^\W_]+", name.replace("pci-e", "pcie")))


def _telling_words(name: str) -> set[str]:
    return _words(name) - _MAKER or _words(name)


def naming_device(names: Iterable[str], device: str | None) -> list[str]:
    """Those all of whose words the device has, the most specific last."""
    has = _words(device or "")
    if has & _SXM_UNLESS_NAMED and not has & _OTHER_FORMS:
        has.add("sxm")
    found = [name for name in names if _words(name) and _telling_words(name) <= has]
    return sorted(found, key=lambda name: (len(_words(name) - _MAKER), len(name)))


def listed_card(names: Iterable[str], device: str | None) -> str | None:
    """The entry that is about this very card. A variant, another memory size or a MIG slice takes no other's."""
    if (card := datasheet(device or "")) is None:
        return None
    device = f"{device} {card.name}"
    has = _words(device)
    variants = has & _VARIANTS if has & _SXM_UNLESS_NAMED else set()
    if "nvl" in variants:  # An NVL card is a PCIe card.
        variants.discard("pcie")
    own = [name for name in naming_device(names, device) if variants <= _words(name) and datasheet(name) == card]
    return own[-1] if own else None


def naming_target(names: Iterable[str], model: CostModel) -> list[str]:
    """Those that name its model, and then those that name the target itself."""
    own = dict.fromkeys([model.model.casefold(), model.target.casefold()])
    listed = list(names)
    return [name for wanted in own for name in listed if name.casefold() == wanted]
