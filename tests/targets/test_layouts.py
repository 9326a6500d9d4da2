"""Which layouts each engine takes, and what they put on the fullest GPU."""

import json
from dataclasses import replace

import pytest

from helmeff_ray.backends.sizing import anatomy_of
from helmeff_ray.cluster.allocation import nodes_for, shape_of
from helmeff_ray.targets.anatomy import Format
from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.layout import GIB, choose_layout, weights_problem
from helmeff_ray.targets.memory import footprint, model_size, sizing_problem
from helmeff_ray.targets.quantization import Checkpoint
from helmeff_ray.targets.support import layout_problem
from tests.support.engines import LLAMA, make_target
from tests.support.layouts import AWQ, DENSE, EXPERTS, FP8_BLOCKS, INT4, NVFP4, compressed, on_vllm

ONE_CELL = {"prompt_tokens": 16, "output_tokens": 2}


def widths(target):
    return [tp for tp in (1, 2, 3, 4, 8, 16) if layout_problem(replace(target, tp=tp)) is None]


@pytest.mark.parametrize(
    ("fields", "quantization", "engine", "taken"),
    [
        (DENSE, None, {}, [1, 2, 4, 8]),
        (DENSE, AWQ, {}, [1]),
        (DENSE, AWQ | {"modules_to_not_convert": ["mlp"]}, {}, [1, 2, 4, 8]),
        (DENSE, FP8_BLOCKS, {}, [1]),
        (DENSE, compressed((["Linear"], INT4)), {}, [1, 2]),
        # vLLM regroups the experts of an FP8 checkpoint down to 32, but not those of compressed-tensors.
        (EXPERTS, FP8_BLOCKS, {}, [1, 2, 4]),
        (EXPERTS, compressed((["Linear"], INT4)), {}, [1, 2]),
        (EXPERTS, compressed((["Linear"], INT4)), {"enable_expert_parallel": True}, [1, 2, 4, 8]),
    ],
)
def test_tp_keeps_heads_and_quantization_groups_whole(fields, quantization, engine, taken):
    assert widths(on_vllm(fields, quantization, engine=engine)) == taken


@pytest.mark.parametrize(
    ("engine", "tp", "fits_one_gpu"),
    [
        ({"gpu_memory_utilization": 0.9}, 1, True),
        ({"gpu_memory_utilization": 0.7}, 2, False),
        ({"gpu_memory_utilization": 0.3}, 4, False),
        ({"gpu_memory_utilization": 0.3, "kv_cache_memory_bytes": 1024}, 1, True),
    ],
)
def test_a_layout_stays_inside_the_engines_share_of_a_gpu(engine, tp, fits_one_gpu):
    target = replace(on_vllm(DENSE, None, tp="auto", engine=engine), cells=(Cell(1, 1),))
    gpu_bytes = footprint(target).weight_bytes / 0.8
    assert choose_layout(target, gpu_bytes, gpus_per_node=8).tp == tp
    assert (weights_problem(target, gpu_bytes) is None) == fits_one_gpu


def test_auto_takes_pipeline_stages_where_tp_would_cut_a_group():
    target = on_vllm(DENSE, AWQ, tp="auto")
    chosen = choose_layout(target, footprint(target).weight_bytes, gpus_per_node=8)
    assert chosen.tp == 1 and chosen.pp > 1
    with pytest.raises(ValueError, match="1152 MLP units into slices of 576, and its quantization has groups of 128"):
        on_vllm(DENSE, AWQ, tp=2)


def test_the_end_stages_hold_the_embeddings(cli):
    words = ["model=llama3_1_8b", "model.llama3_1_8b.tp=1", "model.llama3_1_8b.pp=4", "grid.prompt_tokens=1"]
    (row,) = cli("plan", *words, "grid.output_tokens=1", "--format", "json").json
    layer = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert row["memory_per_gpu_gib"] == round(2 * (8 * layer + 128256 * 4096) / GIB, 1) == 4.2


def test_stages_hold_their_own_layers():
    """Only the last of three layers has experts, and vLLM gives a spare layer to the first of two stages."""
    mixed = on_vllm(EXPERTS | {"mlp_only_layers": [0, 1], "tie_word_embeddings": True, "num_experts": 16}, pp=2)
    attention, embeddings = 1024 * (2 * 1024 + 2 * 256), 512 * 1024
    assert mixed.parallelism.stage_layers == (2, 1)
    assert footprint(mixed).weight_bytes == pytest.approx(2 * (attention + 16 * 3 * 1024 * 384 + embeddings), rel=0.001)
    # With a long enough context, the stage with two caches is the fuller.
    first = 2 * (2 * (attention + 3 * 1024 * 1152) + embeddings) + 10**5 * 2 * 2 * 256 * 2
    assert footprint(mixed).bytes_for(Cell(10**5, 0)) == pytest.approx(first, rel=0.001)
    assert make_target(backend="megatron", architecture=LLAMA, pp=2).parallelism.stage_layers == (2, 1)
    assert make_target(ONE_CELL, serve="sglang", architecture=LLAMA, pp=2).parallelism.stage_layers == (1, 2)


def test_an_unknown_model_type_is_sized_by_its_architecture_or_its_text_model():
    renamed = LLAMA | {"model_type": "own", "architectures": ["LlamaForCausalLM"], "auto_map": {"AutoConfig": "a.B"}}
    wrapped = {"model_type": "own_vl", "architectures": ["OwnVL"], "auto_map": {"AutoConfig": "a.B"}}
    assert anatomy_of(renamed) == anatomy_of(wrapped | {"llm_config": renamed}) == anatomy_of(LLAMA)


@pytest.mark.slow
def test_a_hybrid_model_with_a_width_for_each_module(cli, tmp_path):
    text = DENSE | {"model_type": "qwen3_5_text", "num_hidden_layers": 2, "head_dim": 128}
    text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
    listed = {"model.language_model.layers.1.self_attn.o_proj": "FP8", "lm_head": "W4A16_NVFP4"}
    listed |= {"model.language_model.layers.0.mlp.up_proj": "NVFP4"}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {k: {"quant_algo": v} for k, v in listed.items()}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    plain = make_target(backend="vllm", id=str(tmp_path))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": mixed}))
    target = make_target(backend="vllm", id=str(tmp_path))
    saved = 1024 * 1024 * 1 + (512 + 1152) * 1024 * (2 - 4.5 / 8)
    assert model_size(plain).weight_bytes - model_size(target).weight_bytes == saved
    assert model_size(target).kv_bytes_per_token == 2 * 256 * 2 and widths(target) == [1, 2]


@pytest.mark.parametrize(
    ("config", "module", "expected"),
    [
        (compressed((["Linear"], INT4), (["re:.*down_proj"], {"num_bits": 8})), "mlp.down_proj", Format(8)),
        (compressed((["Linear"], INT4), (["re:.*down_proj"], {"num_bits": 8})), "mlp.up_proj", Format(4.25, 64)),
        (compressed(([r"re:.*experts\.\d+\.w1"], INT4)), "mlp.experts.gate_up_proj", Format(4.25, 64)),
        (compressed((["re:.*experts.*"], INT4)), "self_attn.q_proj", None),
        (AWQ | {"quant_method": "gptq", "dynamic": {r"+:.*\.1\..*": {"bits": 8}}}, "mlp.up_proj", Format(8.125, 128)),
        (AWQ | {"quant_method": "gptq", "dynamic": {"-:.*attn.*": {}}}, "self_attn.q_proj", None),
        (NVFP4 | {"exclude_modules": ["backbone.layers.1.mixer*"]}, "mixer.in_proj", None),
        (FP8_BLOCKS | {"ignore": ["mlp.gate", "model.layers.12"]}, "mlp.gate_proj", Format(8, 128)),
        (FP8_BLOCKS | {"ignore": ["model.layers.*.self_attn"]}, "self_attn.q_proj", None),
        (FP8_BLOCKS | {"ignore": ["re:.*shared_experts.*"]}, "mlp.shared_experts.up_proj", None),
        (FP8_BLOCKS | {"ignore": ["language_model.model.layers.1.self_attn"]}, "self_attn.k_proj", None),
    ],
)
def test_each_module_has_the_format_that_the_config_gives_it(config, module, expected):
    assert Checkpoint(config).format_of(f"model.layers.1.{module}", ".experts." in module) == expected


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "aqlm"}, "aqlm is not known"),
        ({"quant_method": "modelopt", "quantized_layers": {"blocks.0.x": {"quant_algo": "FP8"}}}, "names none"),
        (FP8_BLOCKS | {"ignore": ["re:("]}, "malformed"),
    ],
)
def test_formats_that_cannot_be_read_give_no_size(config, cause):
    assert cause in sizing_problem(on_vllm(LLAMA, config))


@pytest.mark.parametrize(
    ("server", "engine", "gpus", "experts_share", "attention_share"),
    [
        ("vllm", {"enable_expert_parallel": True}, 2, 1 / 2, 1 / 2),
        ("vllm", {"data_parallel_size": 2}, 4, 1 / 4, 1 / 2),
        ("vllm", {"data_parallel_size": 3, "enable_expert_parallel": True}, 6, 2 / 8, 1 / 2),
        ("sglang", {"dp_size": 3}, 6, 1 / 2, 1 / 2),
        ("sglang", {"attn_dp_size": 2, "ep_size": 2}, 2, 1 / 2, 1),
    ],
)
def test_data_and_expert_parallelism(server, engine, gpus, experts_share, attention_share):
    target = make_target(ONE_CELL, serve=server, architecture=EXPERTS, tp=2, engine=engine)
    experts, rest = 3 * 8 * 3 * 1024 * 384, 3 * 1024 * (2 * 1024 + 2 * 256) + 2 * 512 * 1024
    held = 2 * (experts * experts_share + rest * attention_share)
    assert target.ranks == sum(shape_of(target, [8, 8])) == gpus
    assert footprint(target).weight_bytes == pytest.approx(held, rel=0.005)


def test_a_server_gets_equally_many_gpus_on_each_node():
    target = make_target(ONE_CELL, serve="vllm", architecture=DENSE, tp=4, engine={"data_parallel_size": 3})
    assert (shape_of(target, [8, 8]), shape_of(target, [8, 8, 8]), nodes_for(target, 8)) == (None, (4, 4, 4), 3)
    on_one_node = make_target(ONE_CELL, serve="sglang", architecture=DENSE, tp=4, engine={"dp_size": 3})
    assert "all 12 GPUs on one node" in choose_layout(on_one_node, None, 8).error


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"backend": "vllm", "engine": {"data_parallel_size": 2}}, "only as a server; add model.m.serve=vllm"),
        ({"backend": "vllm", "engine": {"enable_expert_parallel": True}}, "this model is dense"),
        ({"backend": "vllm", "engine": {"prefill_context_parallel_size": 2}}, "prefill_context_parallel_size is not"),
        ({"backend": "vllm", "tp": 2, "engine": {"decode_context_parallel_size": 2}}, "a multiple of 4"),
        ({"serve": "vllm", "engine": {"data_parallel_size": [2, 4]}}, "takes one whole number"),
        ({"serve": "vllm", "engine": {"data_parallel_size_local": 2}}, "data_parallel_size_local is not supported"),
        ({"serve": "sglang", "engine": {"dp_size": 2, "enable_dp_attention": True}}, "engine.attn_dp_size"),
        ({"serve": "sglang", "architecture": EXPERTS, "engine": {"ep_size": 2}}, "tp=1 is not a multiple of its 2"),
        ({"serve": ["own", "{port}"], "engine": {"dp_size": 2}}, "give their total as model.m.tp"),
        ({"backend": "megatron", "engine": {"context_parallel_size": 2}}, "context_parallel_size is not supported"),
        ({"backend": "megatron", "engine": {"expert_model_parallel_size": 2}}, "expert_model_parallel_size is not"),
    ],
)
def test_parallelism_that_would_not_run_as_recorded_is_refused(model, cause):
    with pytest.raises(ValueError, match=cause):
        make_target(ONE_CELL, **{"architecture": DENSE} | model)
