"""Everything that a program may rely on, one fact a line. interface.txt holds the lines of every release so far.

To add those of a new release: `python -m tests.release.interface`, merged into that file with `sort -u`.
"""

import dataclasses
import inspect
import logging
import tempfile
import typing
from pathlib import Path

from pydantic import BaseModel

import helmeff_ray
from helmeff_ray.backends import protocol
from helmeff_ray.cli.parser import _build
from helmeff_ray.config.schema import Config
from helmeff_ray.resources import config_groups
from helmeff_ray.store.schema import TRIALS
from helmeff_ray.targets.architecture import Architecture
from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.target import Target
from tests.helm.suites import instance, stat, write_run
from tests.release.folders import REPLAY, copy_of

# A backend is never handed a target that is skipped, so it could not have read why.
_NOT_FOR_BACKENDS = {"excuse"}


def _signature(owner, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "by name" if parameter.kind is parameter.KEYWORD_ONLY else f"at {position}"
        default = "required" if parameter.default is parameter.empty else f"default {parameter.default!r}"
        yield f"argument {owner}({parameter.name}) {place}, {default}"


def functions():
    for name in helmeff_ray.__all__:
        value = getattr(helmeff_ray, name)
        if inspect.isclass(value):
            yield f"class {name}({value.__base__.__name__})"
        else:
            yield from _signature(name, value)


def backend_protocol():
    for kind in (protocol.Seat, protocol.Engine, protocol.Generation):
        yield from _signature(kind.__name__, kind)
    for method in ("__init__", "describe", "generate", "close"):
        yield from _signature(f"Backend.{method}", getattr(protocol.Backend, method))
    for kind in (Target, Architecture, Cell):
        fields = kind._fields if kind is Cell else [field.name for field in dataclasses.fields(kind)]
        own = [name for name, value in vars(kind).items() if isinstance(value, property) or inspect.isfunction(value)]
        names = {name for name in [*fields, *own] if not name.startswith("_")} - _NOT_FOR_BACKENDS
        yield from (f"attribute {kind.__name__}.{name}" for name in names)


def flags():
    for verb, parser in _build()[1].items():
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                yield f"flag {verb} {flag}{', required' * (action.required and bool(action.option_strings))}"
                yield from (f"flag {verb} {flag} {choice}" for choice in action.choices or ())


def _sections(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _sections(argument)


def config_keys(section=Config, prefix=""):
    for name, field in section.model_fields.items():
        yield f"key {prefix}{name}"
        for inner in set(_sections(field.annotation)) - {section}:  # A variant has its model's keys.
            yield from config_keys(inner, f"{prefix}{name}.")


def config_files():
    return [f"file conf/{group}/{name}.yaml" for group, names in config_groups().items() for name in names]


def _tables(folder):
    imported, api = copy_of("imported", folder), copy_of("api", folder)
    workload, suite = folder / "requests.csv", folder / "suite"
    workload.write_text("prompt_tokens,output_tokens\n100,10\n")
    write_run(suite, "qa", "a/b", [instance(0, 100, 10)], [stat("exact_match", 0.5)])
    request = {"prompt_tokens": 100, "output_tokens": 10}
    replay = [*REPLAY, f"model.replay.source={imported}", "sampling.repeats=2", f"run_dir={folder}/replay"]
    return {
        "run": helmeff_ray.run(*replay),
        "plan": helmeff_ray.plan("model=llama3_1_8b"),
        "submit": helmeff_ray.submit("model=llama3_1_8b", "slurm.python=python", dry_run=True),
        "status": helmeff_ray.status(api),
        "fit": helmeff_ray.fit(api),
        "import_": helmeff_ray.import_(imported / "trials/part-00000001.parquet", out=folder / "again"),
        "predict": helmeff_ray.predict(imported, **request),
        "predict(workload)": helmeff_ray.predict(imported, workload=workload),
        "predict(per_request)": helmeff_ray.predict(imported, workload=workload, per_request=True),
        "predict(by scenario)": helmeff_ray.predict(imported, workload=suite, by="scenario"),
        "predict(by group)": helmeff_ray.predict(imported, workload=suite, by="group"),
        "estimate": helmeff_ray.estimate(imported, arch="qwen3_8b", **request),
        "compare": helmeff_ray.compare(imported, imported, fail_above=5),
        "utilization": helmeff_ray.utilization(imported),
        "hardware": helmeff_ray.hardware(api, arch="llama3_2_1b"),
        "tradeoff": helmeff_ray.tradeoff(
            suite, from_runs=imported, metric="exact_match", mapping={"a/b": "llama3_2_1b"}
        ),
        "export": helmeff_ray.export(imported, to="csv", out=folder / "sheets"),
        "report": helmeff_ray.report(imported),
    }


def columns():
    yield from (f"column trials.{field.name} {field.type}" for field in TRIALS)
    with tempfile.TemporaryDirectory() as folder:
        for verb, table in _tables(Path(folder)).items():
            yield from (f"column {verb}.{name}" for name in table.column_names)
            yield from (f"metadata {verb}.{key.decode()}" for key in table.schema.metadata or ())


def interface():
    return sorted({*functions(), *backend_protocol(), *flags(), *config_keys(), *config_files(), *columns()})


if __name__ == "__main__":
    logging.disable()
    print("\n".join(interface()))
