import logging
from collections.abc import Iterator

import pyarrow as pa

from helmeff_ray.api.executors import require_ray
from helmeff_ray.api.fetch import missing_downloads
from helmeff_ray.api.prepare import command_line, targets_of
from helmeff_ray.api.results import PathLike, table_of, verb
from helmeff_ray.backends.machine import this_machine
from helmeff_ray.backends.servers.python import Python
from helmeff_ray.config.schema import Config
from helmeff_ray.errors import InputError, RayUnavailable, listing
from helmeff_ray.measure.devices import ENGINES_ON_LOOPBACK
from helmeff_ray.measure.doctor.check import Check, EngineUse, Examination, Verdict
from helmeff_ray.measure.doctor.local import examine_this_machine
from helmeff_ray.targets.load_config import load_config
from helmeff_ray.targets.target import Target

log = logging.getLogger(__name__)

# The time allowed for one small model to load and run. vLLM took 96 s for a larger one.
_STEP_TIMEOUT_S = 600


@verb
def doctor(*overrides: str, config_dir: PathLike | None = None) -> pa.Table:
    """Check this machine, or the cluster, for a sweep. Rows have `check`, `status`, `detail`, `node` and `engine`."""
    config = load_config(overrides, config_dir)
    targets = targets_of(config)
    checks = list(_sweep_checks(config, targets, command_line(("fetch", *overrides), config_dir)))
    exam = Examination(
        engines=_engine_uses(targets),
        variables=ENGINES_ON_LOOPBACK,
        timeout_s=min(_STEP_TIMEOUT_S, config.cluster.load_timeout_s),
        gpu_ids=[],
        requires_gpus=config.cluster.device == "gpu",
    )
    if exam.engines:
        log.info("Running a small model on each engine and node. On GPUs this takes a few minutes.")
    checks += _examine(config, targets, exam)
    return table_of(
        {"check": one.name, "status": one.verdict.value, "detail": one.detail, "node": one.node, "engine": one.engine}
        for one in checks
    )


def _examine(config: Config, targets: list[Target], exam: Examination) -> list[Check]:
    if config.cluster.executor == "local":
        return examine_this_machine(config, targets, exam)
    try:
        require_ray()
        from helmeff_ray.cluster.checkup import examine_cluster

        return examine_cluster(config, targets, exam)
    except RayUnavailable as error:
        return [Check("cluster", Verdict.FAIL, str(error)), *examine_this_machine(config, targets, exam)]
    except InputError as error:
        return [Check("cluster", Verdict.FAIL, str(error))]


def _engine_uses(targets: list[Target]) -> list[EngineUse]:
    # The engine that is installed here says nothing about a server with a Python of its own.
    targets = [target for target in targets if not (target.served and target.served.python)]
    specs = {
        target.backend: target.engine_spec for target in targets if target.runs_engine and target.engine_spec.class_path
    }
    replayed = {target.backend for target in targets if target.replays_on_a_gpu}
    return [EngineUse(spec, wants_graphs=backend in replayed) for backend, spec in specs.items()]


def _check_own_python(target: Target, path: str) -> Check:
    try:
        versions = Python(path).checked_versions(target, this_machine())
    except InputError as error:
        return Check("engine", Verdict.FAIL, f"{target.name}: {error}")
    found = ", ".join(f"{name} {version}" for name, version in versions.items())
    return Check("engine", Verdict.OK, f"{target.name}: {path} has {found}; its server is not started here")


def _sweep_checks(config: Config, targets: list[Target], fetch_command: str) -> Iterator[Check]:
    """No request is sent to an endpoint, since it may cost money."""
    broken = [target for target in targets if target.error]
    for target in broken:
        yield Check("targets", Verdict.FAIL, f"{target.name}: {target.error}")
    for target in targets:
        if target.served and target.served.python:
            yield _check_own_python(target, target.served.python)
        elif target.served and not target.engine_spec.class_path:
            yield Check("engine", Verdict.SKIP, f"{target.name}: its server is not started here; try a short stage")
        if target.skip_reason:
            yield Check("targets", Verdict.SKIP, f"{target.name} will be skipped: {target.skip_reason}")
    if not broken:
        yield Check("targets", Verdict.OK, f"{sum(not target.skip_reason for target in targets)} to measure")
    if missing := missing_downloads(config, targets):
        advice = f"If the nodes have no internet, first run: {fetch_command}"
        yield Check("downloads", Verdict.WARN, f"not downloaded yet: {listing(missing)}. {advice}")
    else:
        yield Check("downloads", Verdict.OK, "nothing is left to download")
