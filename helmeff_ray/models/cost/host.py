"""Who was waiting: whether a target's times are those of its GPU, or of the host that feeds it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray import units
from helmeff_ray.models.cost.cost_model import CostModel
from helmeff_ray.models.cost.limits import decode_shares
from helmeff_ray.models.fits.columns import floats
from helmeff_ray.store.manifest import TargetRecord

# A replay keeps the device working for nearly all of a request. Below this share, the host is part of the answer.
_LEAST_DEVICE_SHARE = 0.9
# On an H200, eager loops decoded at 2 to 6% of the peak bandwidth, and replayed ones at 10 to 62%.
_LEAST_PEAK_SHARE = 0.1
# A GPU's clock moves in steps of about 1%. A few of them do not show in a time.
_LEAST_CLOCK_SHARE = 0.95
# The only reason that NVIDIA's GPUs report without having slowed down: they touch the cap under any heavy load.
_POWER_CAP = "power_cap"


def device_share(trials: pa.Table) -> float | None:
    """The part of a typical request in which the device worked, where it was measured."""
    measured = trials.filter(pc.field("device_s").is_valid())
    if not len(measured):
        return None
    return float(np.median(floats(measured, "device_s") / floats(measured, "runtime_s")))


def host_warning(model: CostModel) -> str | None:
    if model.kind != "idealized":
        return None
    evidence = _evidence_of_waiting(model)
    if evidence is None:
        return None
    if model.cuda_graphs:
        remedy = "Give it idle cores of its own (cluster.cpus_per_worker, cluster.whole_nodes), or a larger batch"
    else:
        remedy = "Measure it again with CUDA graphs: a new run_dir, with engine.cuda_graphs left on"
    return f"{evidence}, so these times depend on the host's CPU. {remedy}"


def _evidence_of_waiting(model: CostModel) -> str | None:
    if model.device_share is not None:
        if model.device_share >= _LEAST_DEVICE_SHARE:
            return None
        return f"bound by the host: the device worked for only {units.percent(model.device_share)} of each request"
    lengths = model.prompt_lengths()
    if not lengths:
        return None
    smallest_batch = min(lengths)
    shares = decode_shares(model, smallest_batch, lengths[smallest_batch][0])
    # A large batch reads little for the arithmetic that it does.
    if shares is None or max(shares) >= _LEAST_PEAK_SHARE:
        return None
    return f"probably bound by the host: decode reaches {units.percent(shares.bandwidth)} of the GPU's bandwidth"


def throttling_warning(record: TargetRecord, trials: pa.Table) -> str | None:
    """Warn only of trials whose clock fell. Rows with no clock count for any reason but the power cap."""
    flagged = trials.filter(pc.list_value_length(pc.field("throttling")) > 0)
    if not len(flagged):
        return None
    clocks = floats(flagged, "sm_clock_mhz")
    rated = [load.max_sm_clock_mhz for load in record.loads if load.max_sm_clock_mhz]
    full_clock = max(rated, default=pc.max(trials["sm_clock_mhz"]).as_py() or 0)
    beyond_power_cap = np.array([reasons != [_POWER_CAP] for reasons in flagged["throttling"].to_pylist()])
    fell = np.where(np.isnan(clocks), beyond_power_cap, clocks < _LEAST_CLOCK_SHARE * full_clock)
    slowed = flagged.filter(fell)
    if not len(slowed):
        return None
    reasons = ", ".join(sorted(pc.unique(pc.list_flatten(slowed["throttling"])).to_pylist()))
    warning = f"the GPU was throttled ({reasons}) at the end of {len(slowed)} of {len(trials)} trials"
    if lowest := pc.min(slowed["sm_clock_mhz"]).as_py():
        warning += f": its clock fell from {full_clock:,} to as low as {lowest:,} MHz"
    return warning
