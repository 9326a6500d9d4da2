import contextlib

import pytest
import ray

from tests.support import stand_in
from tests.support.commands import assert_each_trial_once, finish, manifest, rows, start, wait_for
from tests.support.ray_cluster import local_cluster

pytestmark = pytest.mark.cluster

SMALL_GRID = ["grid.prompt_tokens=16", "grid.output_tokens=[1,8]", "~model.distilgpt2"]


@pytest.fixture(scope="module")
def cluster():
    with local_cluster({}) as local:
        local.add("a1", 4, cpus=8)
        local.add("a2", 4, cpus=8)
        local.add("h1", 2, "H100")
        yield local


@pytest.fixture
def sweep(cluster, cli, tmp_path):
    def run(layouts, *words, **engine):
        models = [
            word
            for name, (tp, pp) in layouts.items()
            for word in (
                *stand_in.entry(name, folder=tmp_path / "notes", **engine),
                f"model.{name}.tp={tp}",
                f"model.{name}.pp={pp}",
            )
        ]
        result = cli(cluster.word, *SMALL_GRID, *models, f"run_dir={tmp_path}/run", *words)
        result_nodes = {row["target"]: row["node"] for row in rows(tmp_path / "run")}
        return result, result_nodes

    yield run
    wait_for(cluster.idle, "every GPU to be released", 20)


def spans(folder):
    """Each target's time from its first rank's load to its last rank's close."""
    times = {}
    for event in stand_in.events(folder):
        times.setdefault(event["target"], []).append(event["at"])
    return {name: (min(values), max(values)) for name, values in times.items()}


def overlap(first, second):
    return first[0] < second[1] and second[0] < first[1]


def test_targets_share_the_cluster_but_never_a_gpu(sweep, tmp_path):
    layouts = {"one": (1, 1), "two": (2, 1), "piped": (4, 2), "three": (3, 1), "huge": (4, 3)}
    result, nodes = sweep(layouts, "cluster.accelerator=A100", token_s=0.06)
    assert result.code == 1
    assert "huge did not fit the cluster: needs 12 A100 GPUs; there is 2 nodes of 4" in result.out
    assert_each_trial_once(tmp_path / "run", 40)
    assert sorted(nodes["piped"].split(",")) == ["a1", "a2"]
    assert all(nodes[name] in ("a1", "a2") for name in ("one", "two", "three"))
    span = spans(tmp_path / "notes")
    assert span["piped"][1] < min(span[name][0] for name in ("one", "two", "three"))
    assert overlap(span["two"], span["three"])
    loads = [event for event in stand_in.events(tmp_path / "notes") if event["event"] == "load"]
    assert {event["threads"] for event in loads} == {2}
    visible = {event["target"]: set(event["gpus"].split(",")) for event in loads}
    assert [len(visible[name]) for name in ("one", "two", "three")] == [1, 2, 3]
    assert nodes["one"] == nodes["three"] and not visible["one"] & visible["three"]
    assert all("logical GPUs" in row["caveat"] for row in rows(tmp_path / "run"))


def test_one_key_chooses_the_gpu_type_and_whole_nodes_are_not_shared(sweep, tmp_path):
    _, nodes = sweep({"x": (1, 1), "y": (1, 1)}, "cluster.accelerator=H100", "cluster.whole_nodes=true", token_s=0.02)
    assert set(nodes.values()) == {"h1"}
    assert not overlap(*spans(tmp_path / "notes").values())


def test_gpu_types_are_never_pooled(sweep, tmp_path):
    result, _ = sweep({"all": (2, 5)})
    assert result.code == 2
    assert "several GPU types" in result.err and "No target fits" in result.err
    assert sweep({"x": (1, 1)}, "cluster.accelerator=H100")[0].code == 0
    refused, _ = sweep({"x": (1, 1)}, "cluster.accelerator=A100", "sampling.repeats=9")
    assert refused.code == 2 and "logical H100" in refused.err
    missing, _ = sweep({"x": (1, 1)}, "cluster.accelerator=B200")
    assert missing.code == 2 and "cluster.accelerator=TYPE" in missing.err


def test_auto_layout_follows_the_gpus_that_are_there(sweep, tmp_path):
    shape = "{model_type:gpt2,n_layer:64,n_embd:8192,n_head:64,vocab_size:50000,n_positions:2048}"
    refused, _ = sweep({"big": (1, 1)}, f"model.big.architecture={shape}")
    assert refused.code == 2 and "Add model.big.tp=auto to run it on 2 GPUs" in refused.err
    too_large, _ = sweep({"big": (1, 1)}, f"model.big.architecture={shape}", "cluster.gpu_memory_gib=8")
    assert "It takes a cluster with 16 such GPUs" in too_large.err and "tp=auto" not in too_large.err
    result, _ = sweep({"big": ("auto", 1)}, f"model.big.architecture={shape}")
    assert result.code == 0
    assert manifest(tmp_path / "run")["targets"]["big"]["settings"]["tp"] == 2


@contextlib.contextmanager
def held_by_another_job(gpus):
    group = ray.util.placement_group([{"GPU": gpus, "accelerator_type:H100": 0.01}])
    ray.get(group.ready())
    yield
    ray.util.remove_placement_group(group)


def test_the_wait_for_another_job_is_bounded(sweep):
    with held_by_another_job(1):
        result, nodes = sweep({"x": (1, 1), "y": (2, 1)}, "cluster.accelerator=H100", "cluster.wait_s=2")
    assert "y did not fit the cluster: other jobs hold" in result.out
    assert list(nodes) == ["x"]


def test_an_autoscaling_cluster_is_asked_and_waited_for_but_not_for_ever(sweep, cluster, tmp_path):
    words = ["cluster.accelerator=H100", "cluster.autoscaling=true"]
    result, _ = sweep({"wide": (2, 2)}, *words, "cluster.wait_s=1")
    assert result.code == 1 and "waited cluster.wait_s=1" in result.out

    layout = ["model.wide.tp=2", "model.wide.pp=2", f"run_dir={tmp_path}/grown"]
    driver = start(cluster.word, *SMALL_GRID, *stand_in.entry("wide"), *layout, *words, "cluster.wait_s=60")
    groups = ray.util.placement_group_table
    wait_for(lambda: any(group["state"] == "PENDING" for group in groups().values()), "demand", 30)
    cluster.add("h2", 2, "H100")
    assert finish(driver).code == 0
    assert sorted(rows(tmp_path / "grown")[0]["node"].split(",")) == ["h1", "h2"]
