"""The Megatron logs of Narayanan et al. (2023): a block of arguments, then one line per cell."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from helmeff_ray.errors import InputError
from helmeff_ray.importers.imported import Imported, Importer
from helmeff_ray.store.schema import scale_caveat
from helmeff_ray.targets.architecture import Architecture, read_architecture
from helmeff_ray.targets.cut_down import WholeModel, paper_model
from helmeff_ray.targets.gpus import datasheet
from helmeff_ray.textfile import read_text

_ARGUMENT = re.compile(r"\s*(\w+) \.{2,} (.*?)\s*")
_VOCABULARY = re.compile(r"padded vocab .*new size: (\d+)")
_RESULT = re.compile(
    r"Runtime for \{'num_input_tokens': (\d{1,7}), 'num_output_tokens': (\d{1,7})\}: "
    r"(\d+\.\d+) seconds(?: \+- (\d+\.\d+))?\s*$"
)


def complete_from_paper(target: Imported, log: Path) -> None:
    _take_device_from_folder(target, log)
    _match_model(target, log)


def _take_device_from_folder(target: Imported, log: Path) -> None:
    gpu = datasheet(log.resolve().parent.name)
    if gpu and not target.device:
        target.device = gpu.name
        target.notes.append(f"the GPU is taken to be {gpu.name}, after the folder's name; --device sets another")


def _match_model(target: Imported, log: Path) -> None:
    """A log of some of a model's layers stands for the whole model, unless --scale says otherwise."""
    target.helm_name = f"megatron/{target.model}-log"
    logged, described = target.stated_architecture, target.architecture
    if logged is None or described is None:
        return
    whole = paper_model(log.stem, logged) or WholeModel(described, {})
    if whole.is_cut_down_to(logged):
        # A cost model holds the architecture as it ran, and the scale that makes it whole.
        target.architecture, target.anatomy = logged, None
        if not target.is_scale_given:
            target.scale = whole.scale_from(logged)
        target.notes.append(whole.caveat_on(logged, target.scale))
        if not whole.is_reached_by(target.scale, logged):
            return
        if not target.is_scale_given:
            target.notes.append(scale_caveat(target.scale))
        target.gpus = target.gpus or whole.gpus_from((target.tp or 1) * (target.pp or 1))
    target.helm_name, target.training = whole.entry.get("helm_name", target.helm_name), whole.training


class _SetUp(NamedTuple):
    architecture: Architecture | None
    tp: int | None
    pp: int | None
    dtype: str | None


def is_megatron_log(path: Path, head: bytes) -> bool:
    is_json_lines = head.lstrip().startswith((b"{", b"[{"))
    return (path.suffix == ".log" and not is_json_lines) or b"-- arguments --" in head or b"Runtime for {" in head


def _set_up(arguments: dict[str, str]) -> _SetUp:
    numbers = {name: int(value) for name, value in arguments.items() if value.isdecimal()}
    architecture = read_architecture(
        numbers
        | {
            "model_type": "gpt2",
            "intermediate_size": numbers.get("ffn_hidden_size"),
            "head_dim": numbers.get("kv_channels"),
        }
    )
    flags = {"bf16": "bfloat16", "fp16": "float16"}
    dtype = next(
        (dtype for flag, dtype in flags.items() if arguments.get(flag) == "True"), "float32" if arguments else None
    )
    return _SetUp(
        architecture, numbers.get("tensor_model_parallel_size"), numbers.get("pipeline_model_parallel_size"), dtype
    )


def read_megatron_log(path: Path) -> list[Imported]:
    """One target; or one for each set of arguments, if the log was restarted with others."""
    arguments: dict[str, str] = {}
    results: dict[_SetUp, list[dict[str, Any]]] = {}
    for number, line in enumerate(read_text(path).replace("\u00a0", " ").split("\n"), 1):
        if "-- arguments --" in line:
            arguments = {}
        elif match := _ARGUMENT.fullmatch(line):
            arguments[match[1]] = match[2]
        elif match := _VOCABULARY.search(line):
            arguments["vocab_size"] = match[1]
        elif "Runtime for" in line:
            match = _RESULT.search(line)
            if match is None or not all(map(float, match.groups()[:3])):
                raise InputError(f"{path} line {number}: this result is cut short or is not one: {line:.120}")
            row = {"prompt_tokens": int(match[1]), "output_tokens": int(match[2]), "runtime_s": float(match[3])}
            results.setdefault(_set_up(arguments), []).append(row | {"runtime_std_s": match[4] and float(match[4])})
    if not results:
        raise InputError(
            f"{path} has no line like \"Runtime for {{'num_input_tokens': …\", so it is not a Megatron log."
        )
    targets = [
        Imported(path.stem, path.stem, "megatron", trials=pa.Table.from_pylist(rows), **set_up._asdict())
        for set_up, rows in results.items()
    ]
    if len(targets) == 1:
        return targets
    by_layout = len({target.tp for target in targets}) == len(targets)
    for index, target in enumerate(targets, 1):
        target.name += f"/tp{target.tp}" if by_layout else f"/{index}"
        target.notes.append(f"{path.name} was restarted with other arguments, so each set is a target of its own")
    return targets


IMPORTER = Importer(
    recognizes=is_megatron_log,
    read=lambda path, _: read_megatron_log(path),
    suffixes=(".log",),
    complete=complete_from_paper,
)
