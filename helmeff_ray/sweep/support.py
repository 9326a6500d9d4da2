"""Holds a target against its backend's spec, so that `plan` can refuse what would not run."""

from collections.abc import Iterator

from helmeff_ray.errors import InputError
from helmeff_ray.registry import engines
from helmeff_ray.specs import EngineSpec
from helmeff_ray.sweep.memory import sizing_problem
from helmeff_ray.sweep.target import Target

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
    "data_parallel_size": "tp",
    "distributed_executor_backend": "tp",
    "device_map": "tp",
    "pipeline_parallel_size": "pp",
    "pipeline_model_parallel_size": "pp",
}
_SET_BY_THE_SWEEP = {"host", "port", "uds", "api_key", "served_model_name", "alias"}
# A model is sized by these, before its engine is asked about any option.
_SIZING_OPTIONS = ("kv_cache_dtype", "quantization")


def check_support(target: Target) -> None:
    problem = next(_problems(target), None)
    if problem is None and not target.auto_layout:
        problem = layout_problem(target)
    if problem:
        raise InputError(f"{target.name}: {problem}.")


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
    if target.error is not None:  # Its config could not be had.
        return
    if spec.random_weights_only and target.weights == "pretrained":
        yield f"the {spec.name} backend runs random weights only"
    yield from spec.model_problems(target)


def one_value_advice(target: Target, option: str, values: list[object]) -> str:
    words = " ".join(f"model.{target.model}.variants.{_as_name(one)}.engine.{option}={one}" for one in values[:2])
    return f"engine.{option} takes one value. To measure several, write {words} to make each a variant"


def _as_name(value: object) -> str:
    return "".join(letter if letter.isalnum() else "_" for letter in str(value))


def layout_problem(target: Target) -> str | None:
    shape, tp, spec = target.architecture, target.tp, target.spec
    if not isinstance(spec, EngineSpec):
        return None if target.tp * target.pp == 1 and not target.auto_layout else "tp and pp are for engines"
    if spec.one_device_only and target.ranks > 1:
        others = " or ".join(name for name, other in engines().items() if not other.one_device_only)
        return f"the {spec.name} backend runs on one device; use {others} for tp and pp"
    if shape is None:
        return None
    if target.pp > shape.layers:
        return f"pp={target.pp} is more than its {shape.layers} layers"
    split = {"heads": shape.heads, "MLP units": shape.ffn}
    if not (spec.copies_kv_heads and tp % shape.kv_heads == 0):
        split["key-value heads"] = shape.kv_heads
    return next((f"its {size} {part} do not divide by tp={tp}" for part, size in split.items() if size % tp), None)
