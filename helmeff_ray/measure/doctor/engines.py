"""Each engine of a sweep on this node: its fast paths, replay against eager, two GPUs against one, and steadiness."""

import statistics
from collections.abc import Iterator
from dataclasses import replace

from helmeff_ray import units
from helmeff_ray.measure.doctor.check import Check, EngineUse, Examination, Verdict
from helmeff_ray.measure.doctor.probe import Probe, ProbeFailed, ask, probe_engine
from helmeff_ray.targets.specs import EngineSpec

# Replays on a quiet H200 differed by at most 1.1%, and eager repeats by 2% or more.
_MOST_SPREAD = 0.02
# Replay only removes kernel launches. If it is this much slower, it must be running other kernels.
_SLOWEST_REPLAY = 1.05
# Each of two GPUs reads half of the weights. A judgement: no working link between them costs this much more.
_SLOWEST_PAIR = 1.25
# Rounding moves a few greedy tokens between layouts. A wrong sum between the GPUs moves nearly all.
_LEAST_AGREEMENT = 0.5
_EAGER = {"cuda_graphs": False}


def check_engine(exam: Examination, use: EngineUse, on_gpu: bool) -> Iterator[Check]:
    for check in _checks(exam, use, on_gpu):
        yield replace(check, engine=use.spec.name)


def _checks(exam: Examination, use: EngineUse, on_gpu: bool) -> Iterator[Check]:
    spec = use.spec
    try:
        ask(exam, "importable", [(spec.name,)], gpu_ids=[])
    except ProbeFailed as error:
        yield Check("engine", Verdict.FAIL, str(error))
        return
    if not spec.loads_models:
        yield Check("engine", Verdict.OK, "it can be imported; a backend of your own is not loaded here")
        return
    options = {"cuda_graphs": use.wants_graphs} | dict(spec.same_weights_options or {})
    try:
        one = probe_engine(exam, spec.name, on_gpu, options)
        is_replayed = one.loaded.engine.settings.get("cuda_graphs")
        eager = probe_engine(exam, spec.name, on_gpu, options | _EAGER) if is_replayed else one
    except ProbeFailed as error:
        advice = "For the engine's own output, run +sweep=rehearsal with cluster.show_logs=true"
        yield Check("engine", Verdict.FAIL, f"a small model does not run: {error}. {advice}")
        return
    yield judge_fast_paths(one, spec, expects_graphs=on_gpu and use.wants_graphs)
    yield judge_replay(one, eager) if is_replayed else _no_replay(on_gpu)
    if one.replay_problem:
        one, options = eager, options | _EAGER
    yield judge_steadiness(one)
    if spec.one_device_only:
        return
    if len(exam.gpu_ids) < 2:
        yield Check("two_gpus", Verdict.SKIP, "this node has no second GPU")
        return
    try:
        two = probe_engine(exam, spec.name, on_gpu, options, tp=2)
    except ProbeFailed as error:
        advice = "Look at `nvidia-smi topo -m` and NCCL_DEBUG=INFO; NCCL_P2P_DISABLE=1 shows if peer access is at fault"
        yield Check("two_gpus", Verdict.FAIL, f"tp=2 does not run: {error}. {advice}")
    else:
        yield judge_pair(one, two, same_weights=spec.same_weights_options is not None)


def _no_replay(on_gpu: bool) -> Check:
    return Check("replay", Verdict.SKIP, "it runs eagerly" if on_gpu else "CUDA graphs need a GPU")


def judge_fast_paths(probe: Probe, spec: EngineSpec, expects_graphs: bool) -> Check:
    engine = probe.loaded.engine
    versions = [f"{name} {version}" for name, version in engine.versions.items()]
    paths = [f"{name}={engine.settings[name]}" for name in spec.fast_path_settings if name in engine.settings]
    found = ", ".join([*versions, *paths])
    off = [f"{name} is off. {how}" for name, how in spec.fast_path_advice.items() if engine.settings.get(name) == "off"]
    if expects_graphs and not engine.settings.get("cuda_graphs") and not engine.caveat:
        advice = "Its times would be the host's: look for what switches them off, with cluster.show_logs=true"
        return Check("engine", Verdict.FAIL, "; ".join([f"{found}, but no CUDA graphs. {advice}", *off]))
    warnings = [engine.caveat, *off] if engine.caveat else off
    return Check("engine", Verdict.WARN if warnings else Verdict.OK, "; ".join([found, *warnings]))


def judge_replay(replayed: Probe, eager: Probe) -> Check:
    if replayed.replay_problem:
        advice = "Its targets would run eagerly. Install the lock file's versions, or choose engine.cuda_graphs=false"
        return Check("replay", Verdict.FAIL, f"{replayed.replay_problem}. {advice}")
    found = f"{units.duration(replayed.token_s)} a token, against {units.duration(eager.token_s)} eagerly"
    if replayed.loaded.replays:
        found += ", with the same results after another chain of graphs was dropped"
    if replayed.token_s > _SLOWEST_REPLAY * eager.token_s:
        return Check("replay", Verdict.WARN, f"{found}. Replay should not be slower: install the lock file's versions")
    return Check("replay", Verdict.OK, found)


def judge_steadiness(probe: Probe) -> Check:
    lowest, *_, highest = statistics.quantiles(probe.token_times_s, n=10, method="inclusive")
    spread = (highest - lowest) / probe.token_s
    found = f"eight in ten repeats of a decode lie within {units.percent(spread)} of each other"
    if spread > _MOST_SPREAD:
        advice = "Close other programs or use cluster.whole_nodes=true, look for heat, or raise sampling.repeats"
        return Check("steadiness", Verdict.WARN, f"{found}. {advice}")
    return Check("steadiness", Verdict.OK, found)


def judge_pair(one: Probe, two: Probe, same_weights: bool) -> Check:
    if two.replay_problem:
        advice = "Targets on several GPUs would run eagerly. Upgrade NCCL, or choose engine.cuda_graphs=false"
        return Check("two_gpus", Verdict.FAIL, f"tp=2 cannot be replayed: {two.replay_problem}. {advice}")
    found = f"{units.duration(two.token_s)} a token with tp=2, against {units.duration(one.token_s)} with tp=1"
    if same_weights:
        equal = sum(ours == theirs for ours, theirs in zip(one.first_tokens, two.first_tokens, strict=True))
        found += f"; {equal} of {len(one.first_tokens)} tokens are equal"
        if equal < _LEAST_AGREEMENT * len(one.first_tokens):
            advice = "Data is damaged between the GPUs: try NCCL_P2P_DISABLE=1, and tell the node's administrator"
            return Check("two_gpus", Verdict.FAIL, f"{found}. {advice}")
    if two.token_s > _SLOWEST_PAIR * one.token_s:
        advice = "The link between them is slow: look at `nvidia-smi topo -m`, and for NCCL_P2P_DISABLE"
        return Check("two_gpus", Verdict.WARN, f"{found}. {advice}")
    return Check("two_gpus", Verdict.OK, found)
