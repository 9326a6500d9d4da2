import pytest

from tests.support import graphs
from tests.support.commands import assert_each_trial_once, manifest, timed, wait_for
from tests.support.engines import vllm_cpu_environment
from tests.support.ray_cluster import local_cluster

pytestmark = [pytest.mark.cluster, pytest.mark.megatron]
# Megatron records and replays its steps on the stand-in for CUDA's graphs, as it would on a GPU.
ONE_GPU, FOUR_GPUS = (f"model.{name}.backend={graphs.MEGATRON}" for name in ("tiny_gpt", "tiny_gpt_2x2"))
ONLY_ONE_GPU = [ONE_GPU, "~model.tiny_gpt_2x2", "~model.tiny_llama", "~model.tiny_llama_1x2"]


@pytest.fixture(scope="module")
def cluster():
    with local_cluster({"n1": 4, "n2": 4}, vllm_cpu_environment()) as cluster:
        yield cluster


def rehearse(cli, cluster, run_dir, *words):
    """The timed rows of Megatron's targets, each of which must have been replayed in a single load."""
    result = cli("+sweep=rehearsal", *words, cluster.word, f"run_dir={run_dir}")
    wait_for(cluster.idle, "every GPU to be released", 20)
    assert result.code == 0, result.out
    assert all(len(target["loads"]) == 1 for target in manifest(run_dir)["targets"].values())
    replayed = [row for row in timed(run_dir) if "gpt" in row["target"]]
    assert "no fit" not in result.err
    assert replayed and all(0 < row["device_s"] <= row["runtime_s"] for row in replayed)
    return replayed


@pytest.mark.vllm
def test_rehearsal_runs_both_real_engines_across_two_nodes(cli, cluster, tmp_path):
    assert len(rehearse(cli, cluster, tmp_path, ONE_GPU, FOUR_GPUS)) == 2 * 18
    assert_each_trial_once(tmp_path, 4 * 18)
    targets = manifest(tmp_path)["targets"]
    for name in ("tiny_gpt_2x2", "tiny_llama_1x2"):
        assert sorted(targets[name]["loads"][0]["nodes"]) == ["n1", "n2"]
    executors = [targets[name]["environment"]["settings"]["executor"] for name in targets if "llama" in name]
    assert executors == ["uni", "ray"]


@pytest.mark.vllm
def test_vllm_on_two_gpus_of_one_node_starts_its_own_workers(cli, cluster, tmp_path):
    result = cli("+sweep=rehearsal", "model=tiny_llama", "model.tiny_llama.tp=2", cluster.word, f"run_dir={tmp_path}")
    wait_for(cluster.idle, "every GPU to be released", 20)
    assert result.code == 0 and "no fit" not in result.err, result.out
    assert_each_trial_once(tmp_path, 18)
    (target,) = manifest(tmp_path)["targets"].values()
    assert len(target["loads"]) == 1 and target["environment"]["settings"]["executor"] == "mp"


ENGINES = [
    pytest.param(ONLY_ONE_GPU, id="one-gpu"),
    pytest.param([ONE_GPU, FOUR_GPUS], id="all", marks=[pytest.mark.vllm, pytest.mark.extended]),
]


@pytest.mark.parametrize("models", ENGINES)
def test_rehearsal_with_adaptive_sampling(cli, cluster, tmp_path, models):
    replayed = rehearse(cli, cluster, tmp_path, *models, "sampling=adaptive")
    assert {(16, 1), (16, 8), (128, 1), (128, 8)} <= {(row["prompt_tokens"], row["output_tokens"]) for row in replayed}


@pytest.mark.parametrize("models", ENGINES)
def test_rehearsal_with_two_batch_sizes(cli, cluster, tmp_path, models):
    replayed = rehearse(cli, cluster, tmp_path, *models, "grid.batch_size=[1,2]")
    sizes = [row["batch_size"] for row in replayed if row["target"] == "tiny_gpt"]
    assert (sizes.count(1), sizes.count(2)) == (18, 12)
