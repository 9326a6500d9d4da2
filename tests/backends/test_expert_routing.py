"""With random weights, a prompt must reach as many experts as uniform routing would, or a step reads too little."""

from dataclasses import replace

import pytest
import torch

from tests.support.engines import LLAMA, Ranks, make_target

# The wide initial values give these small layers the gain of a real model's.
QWEN3_MOE = LLAMA | {"model_type": "qwen3_moe", "num_hidden_layers": 4, "head_dim": 64, "initializer_range": 0.08}
QWEN3_MOE |= {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 8}


def _experts_of_the_last_layer(worker):
    used = []
    experts = worker.backend.model.model.layers[-1].mlp.experts
    experts.register_forward_pre_hook(lambda _, inputs: used.append(torch.unique(inputs[1]).numel()))
    worker.backend.generate([list(range(120))], 1, 1)
    return used[0], worker.backend.describe().settings.get("expert_routing")


@pytest.mark.slow
def test_transformers_spreads_a_prompt_over_its_experts_unless_its_run_began_otherwise():
    target = make_target(architecture=QWEN3_MOE)
    with Ranks(target) as engine:
        used, routing = engine.call(_experts_of_the_last_layer)
    assert used >= 62 and routing == "uniform_random"
    with Ranks(replace(target, begun_with={"cuda_graphs": False, "revision": None})) as engine:
        used, routing = engine.call(_experts_of_the_last_layer)
    assert used < 48 and routing is None
