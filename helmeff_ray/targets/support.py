"""Holds a target against its backend's spec, so that `plan` can refuse what would not run."""

import itertools
from collections.abc import Iterator

from helmeff_ray.errors import InputError
from helmeff_ray.targets.anatomy import Unsizable
from helmeff_ray.targets.memory import sizing_problem, stored_layers
from helmeff_ray.targets.registry import engines
from helmeff_ray.targets.specs import EngineSpec
from helmeff_ray.targets.target import Target

# Passing one of these through `engine` would make the rows describe something that did not run.
_SET_ELSEWHERE = {
    "model": "id",
    "tokenizer": "tokenizer",
    "hf_overrides": "architecture",
    "load_format": "weights",
    "dtype": "dtype",
    "torch_dtype": "dtype",
    "params_dtype": "dtype",
    "tensor_parallel_size": "tp",
    "tensor_model_parallel_size": "tp",
    "distributed_executor_backend": "tp",
    "device_map": "tp",
    "pipeline_parallel_size": "pp",
    "pipeline_model_parallel_size": "pp",
}
_SET_BY_THE_SWEEP = {"host", "port", "uds", "api_key", "served_model_name", "alias"}
# A model is sized by these, before its engine is asked about any option.
_SIZING_OPTIONS = ("kv_cache_dtype", "quantization")
_UNITS = {"attention": "attention features", "mlp": "MLP units", "experts": "units of an expert"}


def check_support(target: Target) -> None:
    problem = entry_problem(target)
    if problem is None and not target.auto_layout:
        problem = layout_problem(target)
    if problem:
        raise InputError(f"{target.name}: {problem}.")


def entry_problem(target: Target) -> str | None:
    """Why its backend would refuse it in any layout."""
    return next(_problems(target), None)


def _problems(target: Target) -> Iterator[str]:
    for option in sorted(target.engine.keys() & _SET_ELSEWHERE.keys()):
        yield f"engine.{option} is not passed through; use model.{target.model}.{_SET_ELSEWHERE[option]}"
    for option in sorted(target.engine.keys() & _SET_BY_THE_SWEEP) if target.served else ():
        yield f"engine.{option} is not passed through: the sweep gives its server an address, a name and a key"
    if target.served and not target.loads_model and "cuda_graphs" in target.engine:
        yield "engine.cuda_graphs means nothing to this server; use its own option"
    if isinstance(target.spec, EngineSpec):
        yield from _engine_problems(target, target.spec)
    if target.auto_layout and target.runs_engine and target.error is None and (problem := sizing_problem(target)):
        yield f"{problem}. In place of auto, set model.{target.model}.tp to a number"


def _engine_problems(target: Target, spec: EngineSpec) -> Iterator[str]:
    if spec.loads_models and type(target.engine.get("cuda_graphs", True)) is not bool:
        yield "engine.cuda_graphs takes true or false"
    for name in _SIZING_OPTIONS:
        if isinstance(values := target.engine.get(name), list):
            yield one_value_advice(target, name, values)
    yield from spec.option_problems(target)
    if problem := target.parallelism.option_problem:
        yield problem
    if target.error is not None:  # The model's config could not be fetched.
        return
    if spec.random_weights_only and target.weights == "pretrained":
        yield f"the {spec.name} backend runs random weights only"
    yield from spec.model_problems(target)


def one_value_advice(target: Target, option: str, values: list[object]) -> str:
    overrides = " ".join(f"model.{target.model}.variants.{_as_name(one)}.engine.{option}={one}" for one in values[:2])
    return f"engine.{option} takes one value. To measure several, write {overrides} to make each a variant"


def _as_name(value: object) -> str:
    return "".join(letter if letter.isalnum() else "_" for letter in str(value))


def layout_problem(target: Target) -> str | None:
    """Why the target's engine would refuse its tp and pp."""
    spec = target.spec
    if not isinstance(spec, EngineSpec):
        return None if target.tp * target.pp == 1 and not target.auto_layout else "tp and pp are for engines"
    if spec.one_device_only and target.ranks > 1:
        others = " or ".join(name for name, other in engines().items() if not other.one_device_only)
        return f"the {spec.name} backend runs on one device; use {others} for tp and pp"
    layers = target.anatomy or target.architecture
    if layers and target.pp > layers.layers:
        return f"pp={target.pp} is more than its {layers.layers} layers"
    problems = itertools.chain(_head_problems(target, spec), _matrix_problems(target))
    return next(problems, target.parallelism.layout_problem)


def _head_problems(target: Target, spec: EngineSpec) -> Iterator[str]:
    shape, anatomy, tp = target.shape, target.anatomy, target.parallelism.attention_tp
    counts = [("heads", shape.heads)] if shape else []
    # Layers may differ in their key-value heads, and latent attention has only one.
    kv_heads = [tensors.heads for tensors in anatomy.cache] if anatomy and anatomy.cache else []
    for heads in kv_heads or ([shape.kv_heads] if shape else []):
        if not (spec.copies_kv_heads and tp % heads == 0):
            counts.append(("key-value heads", heads))
    if anatomy:
        counts += [("state-space or linear-attention heads or groups", heads) for heads in anatomy.state_heads]
    elif shape and shape.experts == 1:
        counts.append(("MLP units", shape.ffn))
    yield from (f"its {count} {part} do not divide by tp={tp}" for part, count in counts if count % tp)


def _matrix_problems(target: Target) -> Iterator[str]:
    if target.anatomy is None:
        return
    parallelism = target.parallelism
    if parallelism.ep > target.anatomy.experts + parallelism.redundant_experts:
        yield f"its {target.anatomy.experts} experts are too few for expert parallelism over {parallelism.ep} GPUs"
    try:
        kinds = stored_layers(target)
    except Unsizable:
        kinds = target.anatomy.layer_kinds
    for matrices in dict.fromkeys(one for kind in kinds for one in kind.matrices):
        slices, width, stored = parallelism.slices(matrices), matrices.width, matrices.format
        if slices == 1:
            continue
        units = f"{width} {_UNITS[matrices.part]}"
        by = f"tp={slices}" if slices == target.tp else f"a split over {slices} GPUs"
        if width % slices and matrices.part != "attention":
            yield f"its {units} do not divide by {by}"
        if stored and matrices.side == "inputs" and width // slices % stored.group:
            groups = f"its quantization has groups of {stored.group}"
            yield f"{by} cuts its {units} into slices of {width // slices}, and {groups}"
