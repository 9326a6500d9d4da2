import os
from dataclasses import replace

import pynvml
import pytest

from helmeff_ray.backends import cuda_build
from helmeff_ray.backends.machine import Machine
from helmeff_ray.backends.protocol import Engine
from helmeff_ray.backends.reports import Loaded
from helmeff_ray.backends.vllm import SPEC as VLLM
from helmeff_ray.measure.doctor import engines
from helmeff_ray.measure.doctor.node import judge_bandwidth
from helmeff_ray.measure.doctor.probe import Probe
from tests.support import stand_in
from tests.support.commands import ROOT
from tests.support.ray_cluster import local_cluster

A100 = Machine("node", "cpu", 0, "NVIDIA A100-SXM4-80GB", 0, "580.65.06", 8.0)


@pytest.mark.parametrize(
    ("changes", "cuda", "library", "cause"),
    [
        ({}, "13.0", 13000, None),
        ({"driver": "570.86.15"}, "13.0", 12080, "driver 570.86.15 is too old for torch's CUDA 13.0, which needs 580"),
        ({"driver": "535.104.05"}, "13.0", 13000, None),
        ({"driver": "535.104.05"}, "12.6", 12020, None),
        ({"gpu": "Tesla V100", "compute_capability": 7.0}, "13.0", 13000, "no longer supports the Tesla V100"),
        ({}, None, 13000, "without CUDA"),
    ],
)
def test_the_driver_is_held_against_torchs_build(monkeypatch, changes, cuda, library, cause):
    monkeypatch.setattr(cuda_build, "torch_cuda_version", lambda: cuda)
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion_v2", lambda: library)
    problem = cuda_build.driver_problem(replace(A100, **changes))
    assert problem is None if cause is None else cause in problem


def test_the_build_is_read_as_torch_reports_it():
    import torch

    assert cuda_build.torch_cuda_version() == torch.version.cuda


@pytest.mark.parametrize(
    ("name", "terabytes_per_s", "verdict"),
    [
        ("NVIDIA H200", 4.0, "ok"),
        ("NVIDIA H200", 3.0, "warn"),
        ("NVIDIA H200", 2.0, "fail"),
        ("NVIDIA H200 MIG 1g.18gb", 0.5, "skip"),
        ("A card of the future", 2.0, "skip"),
    ],
)
def test_the_slowest_gpus_bandwidth_is_held_against_the_datasheet(name, terabytes_per_s, verdict):
    check = judge_bandwidth({"0": (name, 4.1e12), "3": (name, terabytes_per_s * 1e12)})
    assert check.verdict == verdict and check.detail.startswith("GPU 3, the slowest,")


def probe(*milliseconds, cuda_graphs=True, tokens=(1, 2, 3, 4), problem=None, **settings):
    settings["cuda_graphs"] = cuda_graphs
    loaded = Loaded(Engine("bfloat16", settings=settings), A100, "A100", 1, "", replays=cuda_graphs)
    return Probe(loaded, problem, tuple(value / 1000 for value in milliseconds), tokens)


@pytest.mark.parametrize(
    ("check", "verdict", "words"),
    [
        (engines.judge_fast_paths(probe(2, cuda_graphs=False), VLLM, expects_graphs=True), "fail", "no CUDA graphs"),
        (engines.judge_fast_paths(probe(2, cuda_graphs=False), VLLM, expects_graphs=False), "ok", ""),
        (engines.judge_replay(probe(2), probe(9)), "ok", "2.00 ms a token, against 9.00 ms eagerly"),
        (engines.judge_replay(probe(10), probe(9)), "warn", "should not be slower"),
        (engines.judge_replay(probe(problem="it differs"), probe(9)), "fail", "engine.cuda_graphs=false"),
        (engines.judge_steadiness(probe(*[2.0, 2.01] * 7, 9)), "ok", "0.5%"),
        (engines.judge_steadiness(probe(*[2.0, 2.2] * 7)), "warn", "Close other programs"),
        (engines.judge_pair(probe(2), probe(1.4, tokens=(1, 2, 3, 9)), True), "ok", "3 of 4 tokens"),
        (engines.judge_pair(probe(2), probe(1.4, tokens=(1, 7, 8, 9)), True), "fail", "damaged"),
        (engines.judge_pair(probe(2), probe(5), False), "warn", "nvidia-smi topo"),
        (engines.judge_pair(probe(2), probe(problem="it hangs"), False), "fail", "cannot be replayed"),
    ],
)
def test_each_finding_has_its_verdict_and_remedy(check, verdict, words):
    assert check.verdict == verdict and words in check.detail


@pytest.mark.parametrize(
    ("flashinfer", "deep_gemm", "off"),
    [("on", "unsupported", []), ("off", "on", ["flashinfer"]), ("off", "off", ["flashinfer", "deep_gemm"])],
)
def test_vllms_kernels_that_are_off_are_named_with_what_they_need(flashinfer, deep_gemm, off):
    check = engines.judge_fast_paths(probe(2, flashinfer=flashinfer, deep_gemm=deep_gemm), VLLM, expects_graphs=True)
    assert [name for name in ("flashinfer", "deep_gemm") if f"{name} is off" in check.detail] == off
    assert (check.verdict, "nvcc" in check.detail) == (("warn", True) if off else ("ok", False))


def verdicts(result):
    return {(row["node"], row["check"], row["engine"]): row["status"] for row in result.json}


@pytest.mark.cluster
def test_a_laptop_passes_for_its_own_sweep_and_fails_for_what_it_lacks(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = cli("doctor", "--format", "json")
    found = {check: status for (_, check, _), status in verdicts(result).items()}
    assert result.code == 0 and (found["engine"], found["replay"], found["bandwidth"]) == ("ok", "skip", "skip")

    keyless = ["model.api.provider=openai", "model.api.id=m", "model.api.key_env=NO_SUCH_KEY"]
    result = cli("doctor", *stand_in.only(), "model.mine.backend=no_such.Backend", *keyless)
    assert result.code == 1 and "NO_SUCH_KEY is not set" in result.out and "Cannot import the backend" in result.out
    result = cli("doctor", "+sweep=full")
    assert result.code == 1 and "needs A100 GPUs" in result.out


@pytest.mark.cluster
def test_an_old_driver_and_another_tenant_fail_their_node(cli):
    path = os.pathsep.join([str(ROOT / "tests/support/old_driver"), os.environ["PYTHONPATH"]])
    with local_cluster({"n1": 1}, {"PYTHONPATH": path}) as cluster:
        result = cli("doctor", cluster.word, "--format", "json")
    failed = {row["check"]: row["detail"] for row in result.json if row["status"] == "fail" and row["node"] == "n1"}
    assert result.code == 1 and failed.keys() == {"driver", "tenants"}
    assert "upgrade the driver" in failed["driver"] and "GPU 0" in failed["tenants"]


@pytest.mark.cluster
@pytest.mark.megatron
def test_every_node_is_examined_and_two_ranks_give_the_tokens_of_one(cli):
    with local_cluster({"n1": 2, "n2": 1}) as cluster:
        result = cli("doctor", "+sweep=rehearsal", "model=tiny_gpt", cluster.word, "--format", "json")
    found = verdicts(result)
    assert result.code == 0 and found["n1", "engine", "megatron"] == found["n2", "engine", "megatron"] == "ok"
    assert found["n1", "driver", None] == "warn" and found["n2", "two_gpus", "megatron"] == "skip"
    assert any("8 of 8 tokens are equal" in row["detail"] for row in result.json)


@pytest.mark.gpu
def test_a_real_gpu_passes(cli):
    found = {check: status for (_, check, _), status in verdicts(cli("doctor", "--format", "json")).items()}
    assert [found[check] for check in ("driver", "tenants", "engine", "replay")] == ["ok"] * 4
    assert found["bandwidth"] in ("ok", "skip")
