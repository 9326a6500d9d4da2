"""Each load proves that a replay computes what the eager loop does."""

import torch

from helmeff_ray.backends.graphs.chain import record_chain, warm_up
from helmeff_ray.backends.graphs.device import GraphDevice
from helmeff_ray.backends.torch_loop import Loop, Step

# The same kernels give the same logits, up to the order of a sum. A stale prompt or a lost mask is far above this.
_TOLERANCE = 0.05


class ReplayDiffers(Exception):
    pass


def prove_replay(device: GraphDevice, eager: Loop, recordable: Loop, prompts: torch.Tensor, count: int) -> None:
    """Record on the first of two prompts and replay on the second, after another chain has been dropped."""
    recorded_on, new = prompts
    expected = list(eager(new, count, False))
    warm_up(device, recordable, recorded_on, count, sampled=False)
    pool = device.new_pool()
    other, chain = (
        record_chain(device, pool, recordable, recorded_on, count, sampled=False, keep_logits=True) for _ in range(2)
    )
    del other
    device.release()  # What the other chain freed is now unmapped, so a graph that still uses it fails.
    chain.prompt.copy_(new)
    chain.replay()
    for number, (replayed, reference) in enumerate(zip(chain.steps, expected, strict=True), 1):
        error = _relative_error(replayed, reference)
        if not error <= _TOLERANCE:
            raise ReplayDiffers(f"step {number} of a replay differs from the eager loop by {error:.0%}")
        if not torch.equal(replayed.tokens, reference.tokens):
            return  # A near tie chose another token, so the later steps cannot be compared.


def _relative_error(replayed: Step, reference: Step) -> float:
    if replayed.logits is None or reference.logits is None:
        return 0.0
    ours, theirs = _centred(replayed.logits), _centred(reference.logits)
    if torch.equal(ours, theirs):
        return 0.0
    return float((ours - theirs).norm() / theirs.norm())


def _centred(logits: torch.Tensor) -> torch.Tensor:
    """An offset that all logits share would hide a difference. Random 16-bit weights may overflow in both loops."""
    finite = logits.float().nan_to_num(0.0, posinf=0.0, neginf=0.0)
    return finite - finite.mean(dim=-1, keepdim=True)
