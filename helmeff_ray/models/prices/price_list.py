"""The price that applies to a target, and notes on the user's entries that apply to nothing."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from helmeff_ray.config.prices import Price
from helmeff_ray.models.cost.cost_model import CostModel
from helmeff_ray.models.prices.sources import Entries, shipped_prices
from helmeff_ray.targets.gpus import datasheet

_MOST_NAMED = 6
_MAKER = {"nvidia", "tesla"}
# The driver names these cards' form only where it is not SXM, as in "NVIDIA H100 80GB HBM3".
_SXM_UNLESS_NAMED = {"h100", "h200", "b200", "a100", "v100"}
_OTHER_FORMS = {"pcie", "nvl"}
# Each marks a card of that family with a power and a price of its own, even where its speed is the same.
_VARIANTS = _OTHER_FORMS | {"cnx", "dgxs", "fhhl", "ls"}


@dataclass(frozen=True)
class PriceList:
    """What the user gave. Each field wins over those before it, and all win over the list that ships."""

    configured: Entries
    from_file: Entries
    gpu_usd_per_hour: float | None = None

    def __call__(self, model: CostModel) -> Price:
        """The price and power of the whole target. An entry's are of one GPU, if the target's GPUs are known."""
        entry, devices = self.price_of(model), model.gpus or 1
        hourly = None if entry.is_by_token or entry.usd_per_hour is None else entry.usd_per_hour * devices
        whole: dict[str, Any] = {
            "usd_per_hour": hourly,
            "watts": model.watts or (entry.watts and entry.watts * devices),
        }
        if hourly is None and not entry.is_by_token:
            whole |= {"date": None, "source": None}
        return entry.model_copy(update=whole)

    def price_of(self, model: CostModel) -> Price:
        """All the entries that apply to it, merged into one."""
        shipped = shipped_prices()
        card = _listed_card(shipped, model.device) if model.gpus else None
        price = shipped[card] if card else Price()
        if model.price:
            price = price.updated(model.price)
        for entries in (self.configured, self.from_file):
            for name in _applying(entries, model):
                price = price.updated(entries[name])
        if self.gpu_usd_per_hour is not None and model.gpus:
            price = price.updated(Price(usd_per_hour=self.gpu_usd_per_hour))
        return price

    def notes(self, model: CostModel) -> Iterator[str]:
        """Why something that the user gave does not price this target."""
        if self.gpu_usd_per_hour is not None and not model.gpus:
            yield f"--gpu-usd-per-hour does not price it, since {_why_no_gpus(model)}"
        if not model.gpus:
            for name in _naming_device({**self.configured, **self.from_file}, model.device):
                if not _naming_target([name], model):
                    yield f"the price of {name} does not apply, since {_why_no_gpus(model)}"
        price = self.price_of(model)
        if price.has_token_rates and not price.is_by_token:
            yield "its price by the token is not used, since it needs input_usd_per_million and output_usd_per_million"


def _applying(entries: Entries, model: CostModel) -> list[str]:
    """The most specific last."""
    by_device = _naming_device(entries, model.device) if model.gpus else []
    return by_device + _naming_target(entries, model)


def _why_no_gpus(model: CostModel) -> str:
    way_out = f"give its whole cost in --prices, as `{model.target}: {{usd_per_hour: USD}}`"
    if model.gpus == 0:
        return f"it ran on no GPU; {way_out}"
    if model.kind == "denoised":
        return f"an endpoint does not say how many GPUs serve it; {way_out}"
    return f"its number of GPUs is not recorded; import it with --gpus, or {way_out}"


def unused_entries(runs: Sequence[tuple[PriceList, Sequence[CostModel]]]) -> Iterator[tuple[str, str]]:
    """Each entry of the user's that names no target of these runs and no GPU of theirs, with a note."""
    models = [model for _, own in runs for model in own]
    gpus = [model.device for model in models if model.device and model.gpus]
    known = list(dict.fromkeys([*gpus, *(model.target for model in models)]))
    here = ", ".join(known[:_MOST_NAMED]) + (", …" if len(known) > _MOST_NAMED else "")
    for prices, own in runs:
        for entries, among, origin in (
            (prices.configured, own, "the run's config"),
            (prices.from_file, models, "--prices"),
        ):
            used = {name for model in among for name in _applying(entries, model)}
            for name in entries:
                if name not in used:
                    yield name, f"in {origin}, but applies to no GPU or target here ({here})"
                elif not entries[name].model_dump(exclude_none=True, exclude={"date", "source"}):
                    yield name, f"in {origin}, but gives no price and no power"


def _words(name: str) -> set[str]:
    name = re.sub(r"\b(\d+) ?(?:g|gb|gib)\b", r"\1gb", name.casefold().replace("_", " "))
    name = re.sub(r"\bsxm\d\b", "sxm", name)
    return set(re.findall(r"[^\W_]+", name.replace("pci-e", "pcie")))


def _telling_words(name: str) -> set[str]:
    return _words(name) - _MAKER or _words(name)


def _naming_device(names: Iterable[str], device: str | None) -> list[str]:
    """The names whose words all occur in the device's name, with the most specific last."""
    has = _words(device or "")
    if has & _SXM_UNLESS_NAMED and not has & _OTHER_FORMS:
        has.add("sxm")
    found = [name for name in names if _words(name) and _telling_words(name) <= has]
    return sorted(found, key=lambda name: (len(_words(name) - _MAKER), len(name)))


def _listed_card(names: Iterable[str], device: str | None) -> str | None:
    """The entry that is about this very card. A variant, another memory size or a MIG slice takes no other's."""
    if (card := datasheet(device or "")) is None:
        return None
    device = f"{device} {card.name}"
    has = _words(device)
    variants = has & _VARIANTS if has & _SXM_UNLESS_NAMED else set()
    if "nvl" in variants:  # An NVL card is a PCIe card.
        variants.discard("pcie")
    own = [name for name in _naming_device(names, device) if variants <= _words(name) and datasheet(name) == card]
    return own[-1] if own else None


def _naming_target(names: Iterable[str], model: CostModel) -> list[str]:
    """The names that match its model, followed by those that match the target itself."""
    own = dict.fromkeys([model.model.casefold(), model.target.casefold()])
    listed = list(names)
    return [name for wanted in own for name in listed if name.casefold() == wanted]
