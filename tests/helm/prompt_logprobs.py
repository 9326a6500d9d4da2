"""The one kernel that vLLM needs on the CPU to score a prompt. Name `Loaded` as its worker extension."""

import torch
from helmeff_vllm_cpu.kernels import scheduled
from vllm import _cpu_ops


def _following_ids(count, query_starts, slots, computed, all_ids):
    ids = torch.zeros(count, dtype=torch.int64)
    for _, slot, span in scheduled(slots, query_starts):
        first = int(computed[slot]) + 1
        following = all_ids[slot, first : first + span.stop - span.start]
        ids[span.start : span.start + len(following)] = following
    return ids


class Loaded:
    pass


_cpu_ops.get_prompt_logprobs_token_ids_cpu = _following_ids
