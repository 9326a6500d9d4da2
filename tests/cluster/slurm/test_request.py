"""What a site's settings ask Slurm for, and what `submit` checks the targets against."""

from pathlib import Path

import pytest

from helmeff_ray.cluster.slurm import pyxis
from helmeff_ray.cluster.slurm.cards import possible_cards
from helmeff_ray.cluster.slurm.request import request_of
from helmeff_ray.cluster.slurm.time_limit import Work, suggested_words
from helmeff_ray.config.slurm import Slurm
from helmeff_ray.models.estimates.durations import Basis
from helmeff_ray.targets.load_config import load_config
from tests.support import stand_in

ONE_TASK = "--nodes=1 --ntasks-per-node=1"


@pytest.mark.parametrize(
    ("directives", "settings", "ours", "gpus"),
    [
        ("", {}, f"{ONE_TASK} --cpus-per-task=32 --gres=gpu:8", [8]),
        ("--gpus-per-node=2", {}, f"{ONE_TASK} --cpus-per-task=8", [2]),
        ("--gres=gpu --nodes=2-4", {}, "--ntasks-per-node=1 --cpus-per-task=4", [1, 1]),
        ("--gres=none", {}, f"{ONE_TASK} --cpus-per-task=4", [0]),
        ("--gpus=12", {}, "--cpus-per-gpu=4", [6, 6]),
        ("--gpus=7", {"nodes": 2, "cpus_per_node": 6}, "--nodes=2 --cpus-per-task=6", [4, 3]),
        ("--gpus-per-task=2 --ntasks=4", {"nodes": 2}, "--nodes=2 --ntasks-per-node=2 --cpus-per-task=8", [4, 4]),
        ("--tres-per-task=cpu=6,gres/gpu:a100=3", {}, ONE_TASK, [3]),
        ("--cpus-per-gpu=2 --mem-per-gpu=1G", {"cpus_per_node": 9, "memory": "0"}, f"{ONE_TASK} --gres=gpu:8", [8]),
        ("--exclusive", {}, f"{ONE_TASK} --gres=gpu:8", [8]),
        ("--exclusive=user", {}, f"{ONE_TASK} --cpus-per-task=32 --gres=gpu:8", [8]),
    ],
)
def test_a_directive_replaces_ours(directives, settings, ours, gpus):
    request = request_of(Slurm(directives=directives.split(), **settings))
    assert sorted(request.options) == sorted([*ours.split(), *directives.split()])
    assert list(request.gpus) == gpus


@pytest.mark.parametrize(
    ("directive", "written", "kind"),
    [
        ("--gpus-per-node=2", "--gpus-per-node=h100:2", "h100"),
        ("--gres=gpu_mem:1,gpu:2", "--gres=gpu_mem:1,gpu:h100:2", "h100"),
        ("--gres=nvme:100", "--gres=gpu:h100:8,nvme:100", "h100"),
        ("--gpus=1g.10gb:2", "--gpus=1g.10gb:2", "1g.10gb"),
    ],
)
def test_the_gpu_type_goes_into_a_directive_that_has_none(directive, written, kind):
    request = request_of(Slurm(gpu_type="h100", directives=[directive]))
    assert [option for option in request.options if option.startswith(("--gres", "--gpus"))] == [written]
    assert request.gpu_types == (kind,)


@pytest.mark.parametrize(
    ("kind", "constraint", "sizes"),
    [
        ("a100", None, {(80, 40)}),
        ("a100_80gb", None, {(80, None)}),
        ("a100", "ib&a100-40gb", {(40, None)}),
        ("a100", "gpu&hbm80g", {(80, None)}),
        ("a100", "mem40g&512gb", {(80, 40)}),
        (None, "a100&(gpu40|gpu80)", {(40, None), (80, None)}),
        (None, "[v100*2|h100]", {(32, 16), (79, None)}),
        ("mystery", "ib", set()),
    ],
)
def test_the_size_of_the_card_comes_from_its_type_or_its_features(kind, constraint, sizes):
    cards = possible_cards([kind] if kind else [], constraint, ())
    assert {(gpu.memory_gib, smaller and smaller.memory_gib) for gpu, smaller in cards} == sizes


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["slurm.gpu_type=a100"], 0, "The A100 comes with 40 or 80 GiB"),
        (["cluster.accelerator=A100"], 0, "The A100 comes with 40 or 80 GiB"),
        (["slurm.gpu_type=a100", "slurm.gpus_per_node=2", "model.qwen3_32b.tp=2"], 0, None),
        (["slurm.gpu_type=a100", "slurm.constraint=80gb"], 0, None),
        (["slurm.gpu_type=a100", "cluster.gpu_memory_gib=80"], 0, None),
        (["slurm.constraint=a100&40gb"], 2, "a device that has 40 GiB"),
        (["slurm.constraint=a100-80gb", "slurm.directives=--constraint=a100-40gb"], 2, "a device that has 40 GiB"),
        (["slurm.gpu_type=a100_80gb", "slurm.directives=--gpus=a100_40gb:1"], 2, "a device that has 40 GiB"),
        (["slurm.gpu_type=mystery", "cluster.accelerator=T4"], 0, "The GPU type mystery is unknown"),
        (["slurm.constraint=h100", "cluster.accelerator=A100"], 2, "Add cluster.accelerator=H100"),
        (["slurm.constraint=h100|t4", "cluster.accelerator=H100"], 0, "may be given T4 GPUs"),
        (["slurm.directives=--gpus=3", "model.qwen3_32b.tp=4"], 2, "needs 4 GPUs. Raise --gpus in slurm.directives"),
        (["slurm.directives=--gpus-per-node=4", "model.qwen3_32b.tp=4"], 0, None),
    ],
)
def test_targets_are_checked_against_the_cards_that_the_job_asks_for(cli, words, code, said):
    model = ["model=qwen3_32b", "model.qwen3_32b.tp=1", "slurm.gpus_per_node=1", "slurm.python=python"]
    result = cli("submit", *model, *words, "--dry-run")
    assert result.code == code, result.err
    assert said in result.err if said else "GiB" not in result.err and "unknown" not in result.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["slurm.directives=--gpus=a100:many"], "cannot read the GPUs of --gpus=a100:many"),
        (["slurm.directives=--gpus-per-node"], "[TYPE:]COUNT"),
        (["slurm.directives=--nodes=0"], "--nodes needs a count"),
        (["slurm.directives=[--gres=gpu:2,--gpus-per-node=4]"], "4 by --gpus-per-node and 2 by --gres"),
        (["slurm.directives=--gpus=2", "slurm.nodes=3"], "without a GPU"),
        (["slurm.directives=--ntasks=3", "slurm.nodes=2"], "does not divide evenly"),
        (["slurm.directives=--gpus-per-socket=1"], "needs --sockets-per-node"),
        (["slurm.directives=--ntasks-per-gpu=1"], "Give --ntasks-per-node"),
        (["slurm.srun_options=--gpus-per-task=1"], "put it in slurm.directives"),
        (["slurm.srun_options=--output=x"], "reads their output"),
        (["slurm.srun_options=--export=NONE"], "must begin with ALL"),
        (["slurm.mounts=/data"], "no slurm.image"),
        (["slurm.image=a", "slurm.directives=--container-image=b"], "several images"),
        (["slurm.image=a", "run_dir=/runs/a,b"], "Pyxis cannot mount /runs/a,b"),
    ],
)
def test_a_request_that_cannot_work_is_refused(cli, words, cause):
    result = cli("submit", *stand_in.only(), *words, "--dry-run")
    assert result.code == 2 and cause in result.err


def test_the_container_sees_each_path_of_the_run_once(monkeypatch):
    monkeypatch.chdir("/usr/lib")
    slurm = Slurm(image="i", mounts=["/scratch", "/data:/data:ro"], srun_options="--container-mounts=/a:/b/c/d/e")
    paths = [Path("conf"), Path("/scratch/texts"), Path("/data/runs/1")]
    assert pyxis.step_options(slurm, paths) == [
        "--container-image=i",
        "--container-mounts=/scratch:/scratch,/data:/data:ro,/usr/lib:/usr/lib,/data/runs/1:/data/runs/1,/a:/b/c/d/e",
        "--container-workdir=/usr/lib",
    ]


def test_the_container_sees_what_scoring_reads(tmp_path):
    entries, data = tmp_path / "own.conf", tmp_path / "data, 2026"
    entries.touch()
    data.mkdir()
    config = load_config(["+sweep=score", "model=distilgpt2", f"score.entries={entries}", f"score.data_dir={data}"])
    assert {entries, data} <= set(pyxis.inputs_of(config, None))


def test_the_suggested_time_follows_the_directives():
    works = [Work(3600, Basis.EARLIER_RUN, 4)] * 4
    by_key = suggested_words(works, Slurm(gpus_per_node=4))
    assert by_key == suggested_words(works, Slurm(directives="--gpus-per-node=4")) != suggested_words(works, Slurm())
    assert by_key == "slurm.nodes=1 " + suggested_words(works, Slurm(directives="--gpus=4"))
