"""How each engine spreads a model over GPUs, given tp, pp and the options under `engine`.

The rules are those of vLLM 0.35, SGLang 1.0 and megatron-core 0.16.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from helmeff_ray.targets.anatomy import Matrices
from helmeff_ray.targets.deployment import Deployment

# vLLM and SGLang pad the vocabulary to a multiple of this, whatever tp is.
_VOCABULARY_PADDING = 64

# These choose nodes and GPUs, or need GPUs beyond tp × pp × data parallelism.
_VLLM_REFUSED = {
    "nnodes": 1, "node_rank": 0, "master_addr": None, "master_port": None, "device_ids": None,
    "prefill_context_parallel_size": 1, "enable_elastic_ep": False, "data_parallel_backend": "mp",
    "data_parallel_size_local": None, "data_parallel_rank": None, "data_parallel_start_rank": None,
    "data_parallel_address": None, "data_parallel_external_lb": False, "data_parallel_hybrid_lb": False,
    "data_parallel_multi_port_external_lb": False,
}  # fmt: skip
_SGLANG_REFUSED = {
    "base_gpu_id": 0, "gpu_id_step": 1, "dwdp_size": 1, "disaggregation_mode": "null", "elastic_ep_backend": None,
}  # fmt: skip
_MEGATRON_REFUSED = {
    "context_parallel_size": 1, "hierarchical_context_parallel_sizes": None, "hybrid_context_parallel": False,
    "expert_model_parallel_size": 1, "expert_tensor_parallel_size": None, "num_moe_experts": None,
    "virtual_pipeline_model_parallel_size": None, "pipeline_model_parallel_layout": None,
    "account_for_embedding_in_pipeline_split": False, "account_for_loss_in_pipeline_split": False,
}  # fmt: skip

# By the model_type of the text model.
_VLLM_WITHOUT_PIPELINE = {"gemma3n_text", "mamba2", "zamba2"}
_VLLM_EMBEDS_ON_EVERY_STAGE = {"bloom", "gemma4_text", "gpt2", "mixtral", "opt"}


@dataclass(frozen=True)
class Parallelism:
    # The layers of each pipeline stage. Empty where the model's depth is unknown.
    stage_layers: tuple[int, ...]
    # Into how many slices tensor parallelism cuts attention, a dense MLP, and each expert.
    attention_tp: int
    mlp_tp: int
    expert_tp: int
    # Expert parallelism: the number of ranks among which whole experts are shared out.
    ep: int = 1
    # Data parallelism: the target has this many sets of tp × pp GPUs.
    dp: int = 1
    # How many schedulers share the requests, each with a KV cache of its own.
    schedulers: int = 1
    # Decode context parallelism: the number of ranks among which one sequence's cache is split.
    dcp: int = 1
    redundant_experts: int = 0
    embeds_on_every_stage: bool = False
    needs_one_node: bool = False
    # Why the engine would refuse these options in any layout, and why it would refuse this layout.
    option_problem: str | None = None
    layout_problem: str | None = None

    def slices(self, matrices: Matrices) -> int:
        """Into how many different slices tensor parallelism cuts each of these matrices."""
        ranks = {"mlp": self.mlp_tp, "experts": self.expert_tp}.get(matrices.part, self.attention_tp)
        return min(ranks, matrices.most_slices or ranks)


class _Options:
    """A target's engine options under any spelling that a command line takes. It notes the ones that are invalid."""

    def __init__(self, target: Deployment, refused: dict[str, Any]) -> None:
        self.values = {name.replace("-", "_"): value for name, value in target.engine.items() if value is not None}
        self.problems = [
            f"engine.{name} is not supported, since the sweep places each rank itself; "
            f"use model.{target.model}.tp and pp"
            for name, default in refused.items()
            if self.values.get(name, default) != default
        ]

    def count(self, *names: str, default: int = 1) -> int:
        name = next((name for name in names if name in self.values), None)
        if name is None:
            return default
        value = self.values[name]
        if type(value) is int and min(default, 1) <= value <= 4096:
            return value
        self.problems.append(f"engine.{name} takes one whole number from 1 to 4096, not {value!r:.40}")
        return default


def _first(problems: Iterable[str]) -> str | None:
    return next(iter(problems), None)


def _layers(target: Deployment) -> int:
    shape = target.anatomy or target.architecture
    return shape.layers if shape else 0


def _model_type(target: Deployment) -> str | None:
    return target.shape.model_type if target.shape else None


def _is_dense(target: Deployment) -> bool:
    return target.anatomy is not None and target.anatomy.experts == 1


def _even_stages(target: Deployment, last_longer: int) -> tuple[int, ...]:
    """The spare layers go one each to the stages that end with `last_longer`."""
    each, spare = divmod(_layers(target), target.pp)
    return tuple(each + (last_longer - spare < stage <= last_longer) for stage in range(target.pp)) if each else ()


def _plain(target: Deployment) -> Parallelism:
    return Parallelism(_even_stages(target, target.pp - 2), target.tp, target.tp, target.tp)


def of_unknown_engine(target: Deployment) -> Parallelism:
    """A user's own command or class gets tp × pp GPUs, whatever its options mean."""
    options = _Options(target, {})
    dp, problem = options.count("data_parallel_size", "dp_size"), None
    if dp > target.tp * target.pp:
        problem = f"its data parallelism needs {dp} GPUs or more; give their total as model.{target.model}.tp"
    return replace(_plain(target), option_problem=_first(options.problems), layout_problem=problem)


def of_vllm(target: Deployment, as_server: bool = False) -> Parallelism:
    options = _Options(target, _VLLM_REFUSED)
    dp, dcp = options.count("data_parallel_size"), options.count("decode_context_parallel_size")
    has_ep = bool(options.values.get("enable_expert_parallel"))
    if dp > 1 and not as_server:
        options.problems.append(f"vLLM has data parallelism only as a server; add model.{target.model}.serve=vllm")
    if has_ep and _is_dense(target):
        options.problems.append("engine.enable_expert_parallel needs a mixture of experts, and this model is dense")
    balancing = options.values.get("eplb_config")
    redundant = balancing.get("num_redundant_experts") if isinstance(balancing, dict) else None
    return replace(
        _plain(target),
        # The experts are spread over all data-parallel ranks, with or without expert parallelism.
        expert_tp=1 if has_ep else target.tp * dp,
        ep=target.tp * dp if has_ep else 1,
        dp=dp,
        schedulers=dp,
        dcp=dcp,
        redundant_experts=redundant if type(redundant) is int else 0,
        embeds_on_every_stage=_model_type(target) in _VLLM_EMBEDS_ON_EVERY_STAGE,
        option_problem=_first(options.problems),
        layout_problem=_first(_vllm_layout_problems(target, dcp)),
    )


def _vllm_layout_problems(target: Deployment, dcp: int) -> Iterator[str]:
    if target.pp > 1 and _model_type(target) in _VLLM_WITHOUT_PIPELINE:
        yield f"vLLM has no pipeline parallelism for {_model_type(target)}"
    yield from _vocabulary_problems(target)
    yield from _dcp_problems(target, target.tp, dcp)


def _vocabulary_problems(target: Deployment) -> Iterator[str]:
    if target.shape:
        padded = -(-target.shape.vocabulary // _VOCABULARY_PADDING) * _VOCABULARY_PADDING
        if padded % target.tp:
            yield f"its padded vocabulary of {padded} does not divide by tp={target.tp}"


def _dcp_problems(target: Deployment, attention_tp: int, dcp: int) -> Iterator[str]:
    """Only ranks that would hold copies of a key-value head can split its cache."""
    cache = target.anatomy.cache if target.anatomy else None
    kv_heads = max((tensors.heads for tensors in cache or ()), default=1)
    if dcp > 1 and attention_tp % (kv_heads * dcp):
        yield f"decode context parallelism of {dcp} needs a tp that is a multiple of {kv_heads * dcp}"


def of_sglang(target: Deployment) -> Parallelism:
    options, tp = _Options(target, _SGLANG_REFUSED), target.tp
    dp = options.count("dp_size", "data_parallel_size", "dp")
    attention_dp = options.count("attn_dp_size", "attention_data_parallel_size")
    attention_copies = attention_dp * options.count("attn_cp_size", "attention_context_parallel_size")
    ep = options.count("ep_size", "expert_parallel_size", "ep")
    if options.values.get("moe_a2a_backend", "none") != "none":
        ep = tp
    expert_groups = ep * options.count("moe_dp_size", "moe_data_parallel_size")
    dcp = options.count("dcp_size", "decode_context_parallel_size")
    mlp_tp = options.count("moe_dense_tp_size", default=tp)
    redundant = options.count("ep_num_redundant_experts", default=0)
    if options.values.get("enable_dp_attention"):
        options.problems.append("SGLang has replaced enable_dp_attention and its dp_size by engine.attn_dp_size")
    if ep > 1 and _is_dense(target):
        options.problems.append("expert parallelism needs a mixture of experts, and this model is dense")
    attention_tp = max(1, tp // attention_copies)
    problems = [
        f"tp={tp} is not a multiple of its {count} {groups} groups"
        for groups, count in {"attention": attention_copies, "expert": expert_groups}.items()
        if tp % count
    ]
    if target.anatomy and (target.anatomy.experts + redundant) % ep:
        problems.append(f"its {target.anatomy.experts + redundant} experts do not divide among {ep} ranks")
    return Parallelism(
        stage_layers=_even_stages(target, target.pp - 1),
        attention_tp=attention_tp,
        mlp_tp=mlp_tp,
        expert_tp=max(1, tp // expert_groups),
        ep=ep,
        dp=dp,
        schedulers=dp * attention_dp,
        dcp=dcp,
        redundant_experts=redundant,
        needs_one_node=dp > 1,
        option_problem=_first(options.problems),
        layout_problem=_first([*problems, *_vocabulary_problems(target), *_dcp_problems(target, attention_tp, dcp)]),
    )


def of_megatron(target: Deployment) -> Parallelism:
    """Our builder gives the first stage all spare layers, unless an option says otherwise."""
    options, layers = _Options(target, _MEGATRON_REFUSED), _layers(target)
    each, spare = divmod(layers, target.pp)
    first = options.count("num_layers_in_first_pipeline_stage", default=each + spare if spare else 0)
    last = options.count("num_layers_in_last_pipeline_stage", default=0)
    others, left = target.pp - bool(first) - bool(last), layers - first - last
    stages = (first,) * bool(first) + (left // max(1, others),) * others + (last,) * bool(last)
    is_whole = len(stages) == target.pp and sum(stages) == layers and min(stages) > 0
    return replace(
        _plain(target),
        stage_layers=stages if is_whole else (),
        option_problem=_first(options.problems),
        layout_problem=None if is_whole or not layers else f"its {layers} layers do not make up pp={target.pp} stages",
    )
