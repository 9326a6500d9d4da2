"""Our layout rules and sizes, against vLLM's own model built for one rank on the meta device."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest.mock import MagicMock

import pytest

from helmeff_ray.backends.protocol import Seat
from helmeff_ray.targets.memory import footprint
from helmeff_ray.targets.support import layout_problem
from tests.backends import pretended_gpu
from tests.support.layouts import AWQ, DENSE, EXPERTS, FP8_BLOCKS, INT4, compressed, on_vllm

pytestmark = pytest.mark.vllm

_WITHOUT_KERNELS = {
    "enforce_eager": True,
    "compilation_config": {"mode": 0, "custom_ops": ["none"]},
    "attention_backend": "TRITON_ATTN",
}


def _group(size, rank=0):
    group = MagicMock(world_size=size, rank_in_group=rank, is_first_rank=rank == 0, is_last_rank=rank == size - 1)
    group.device_group.size.return_value, group.device_group.rank.return_value = size, rank
    return group


def weight_bytes_in_vllm(target):
    """On the fullest stage, or the words with which vLLM refuses the layout."""
    pretended_gpu._platform().card = pretended_gpu.H200
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    torch.ops._C.silu_and_mul = None  # A layer looks its kernel up when it is built.
    stages, target = [], replace(target, dtype="float16", engine=target.engine | _WITHOUT_KERNELS)
    try:
        for stage in range(target.pp):
            config = pretended_gpu._in_process(target, Seat("cuda:0"))
            config.device_config.device = torch.device("meta")
            groups = {"TP": _group(target.tp), "EP": _group(target.tp), "PP": _group(target.pp, stage)}
            for name in ("TP", "EP", "PP", "DP", "DCP", "PCP", "WORLD"):
                setattr(parallel_state, f"_{name}", groups.get(name, _group(1)))
            with set_current_vllm_config(config), set_default_torch_dtype(torch.float16), torch.device("meta"):
                stages.append(sum(weight.nbytes for weight in initialize_model(config).parameters()))
    except (ValueError, AssertionError) as error:
        return repr(error)
    return max(stages)


def test_we_take_the_layouts_that_vllm_takes_and_know_their_size():
    groups_of_64 = compressed((["Linear"], INT4), format="pack-quantized")
    targets = [on_vllm(fields, config) for fields in (DENSE, EXPERTS) for config in (AWQ, FP8_BLOCKS, groups_of_64)]
    layouts = [replace(target, tp=tp) for target in targets for tp in (2, 4, 8)]
    layouts += [
        on_vllm(DENSE, tp=8, pp=2),
        on_vllm(DENSE, AWQ, pp=3),
        on_vllm(EXPERTS | {"mlp_only_layers": [0]}, pp=2),
    ]
    layouts += [on_vllm(EXPERTS, groups_of_64, tp=8, engine={"enable_expert_parallel": True})]
    layouts += [replace(on_vllm(DENSE), tp=3)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        found = list(process.map(weight_bytes_in_vllm, layouts))
    assert [layout_problem(layout) is None for layout in layouts] == [isinstance(size, int) for size in found]
    for layout, size in zip(layouts, found, strict=True):
        if isinstance(size, int):
            # At this size, zero points and the scales of regrouped experts show.
            assert footprint(layout).weight_bytes == pytest.approx(size, rel=0.08), (layout.tp, layout.model_config)
