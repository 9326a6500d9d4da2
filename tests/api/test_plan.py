"""What `plan` says a sweep takes and costs, and whether the advice for a model that does not fit works."""

import re

import pytest

from helmeff_ray.models.cost.cost_model import CostModel
from helmeff_ray.models.prices.price_list import PriceList

JSON = ["--format", "json"]
ON_40_GB = ["slurm.gpu_type=a100_40gb", "slurm.python=python"]


def advised(text):
    """The overrides that a message says to add."""
    return [word for words in re.findall(r"Add (\S+=.*?) to ", text) for word in words.split()]


def test_the_time_counts_loading_and_recording(cli):
    (row,) = cli("plan", "+sweep=full", "model=paper_gptj_6b", "sampling=adaptive", *JSON).json
    # On an H200 this model loaded in 14 s, and recorded the 491 steps of such a sweep in 28 s.
    assert (row["estimated_loading_s"], row["estimated_recording_s"]) == pytest.approx((14, 28), rel=0.2)
    parts = sum(row[f"estimated_{part}_s"] for part in ("loading", "recording", "measuring"))
    assert row["estimated_s"] == pytest.approx(parts) == row["estimated_gpu_hours"] * 3600
    (eager,) = cli("plan", "+sweep=full", "model=paper_gptj_6b", "engine.cuda_graphs=false", *JSON).json
    assert eager["estimated_recording_s"] == 0


@pytest.mark.parametrize(
    "words",
    [
        ["+sweep=helm", "model=llama3_1_70b"],
        ["+sweep=load", "load.rate=2", "model=llama3_1_70b"],
        ["+sweep=serving", "model=llama3_1_70b"],
        pytest.param(["+sweep=score", "model=distilgpt2"], marks=pytest.mark.helm),
    ],
)
def test_every_kind_of_sweep_has_a_cost_on_gpus(cli, words):
    (row,) = cli("plan", *words, "cluster.accelerator=H100", *JSON).json
    assert row["estimated_measuring_s"] > 0 and row["estimated_loading_s"] > 30
    assert row["estimated_usd"] == pytest.approx(row["estimated_s"] / 3600 * row["gpus"] * 6.88)


def test_a_cost_needs_a_price_for_that_card(cli):
    words = ["plan", "model=llama3_1_8b", "cluster.accelerator=h200_nvl"]
    unpriced = cli(*words, *JSON)
    assert unpriced.json[0]["estimated_usd"] is None and "no price is listed for the h200_nvl" in unpriced.err
    (row,) = cli(*words, "prices.H200.usd_per_hour=3", *JSON).json
    assert row["estimated_usd"] == pytest.approx(3 * row["estimated_gpu_hours"])
    too_large = cli("plan", "model=llama3_1_70b", "model.llama3_1_70b.tp=1", *JSON)
    assert too_large.json[0]["estimated_usd"] is None and "an A100 is assumed" in too_large.err
    assert "GPU-hours and $" in cli(*words[:2]).out
    assert cli(*words[:2], "cluster.device=cpu", *JSON).json[0]["estimated_usd"] is None


@pytest.mark.parametrize(
    ("device", "usd_per_hour", "watts"),
    [
        ("NVIDIA H200", 7.912, 700),
        ("NVIDIA H200 NVL", None, 600),
        ("Tesla V100-PCIE-32GB", None, 250),
        ("a100_40", 2.74, 400),
        ("NVIDIA A100-SXM-64GB", None, None),
        ("NVIDIA H100 94GB", None, None),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", None, None),
        ("NVIDIA L40S-12Q", None, None),
    ],
)
def test_a_card_takes_no_other_cards_price_or_power(device, usd_per_hour, watts):
    model = CostModel(target="m", model="m", backend="vllm", kind="idealized", device=device, gpus=1)
    price = PriceList({}, {}).price_of(model)
    assert (price.usd_per_hour, price.watts) == (usd_per_hour, watts)


@pytest.mark.parametrize(
    "words",
    [
        ["model=paper_mt_nlg"],
        ["model=llama3_1_70b", "model.llama3_1_70b.variants.narrow.tp=2"],
        ["model=llama3_1_70b", "model.llama3_1_70b.backend=transformers"],
        ["model=qwen3_8b", "model.qwen3_8b.tp=1", "grid.batch_size=64", "grid.prompt_tokens=8000"],
        ["model=qwen3_8b", "model.qwen3_8b.backend=transformers", "grid.batch_size=[1,512]", "grid.prompt_tokens=8000"],
    ],
)
def test_advice_for_a_model_that_does_not_fit_works(cli, words):
    words = [*words, *ON_40_GB, "cluster.device=gpu"]
    (row,) = cli("plan", *words, *JSON).json
    assert row["estimated_s"] is row["estimated_usd"] is None
    (followed,) = cli("plan", *words, *advised(row["error"]), *JSON).json
    assert followed["error"] is None and followed["memory_per_gpu_gib"] < 0.85 * 40
    assert f"on {followed['gpus']} GPU" in row["error"]
    refused = cli("submit", *words, "--dry-run")
    assert refused.code == 2 and cli("submit", *words, *advised(refused.err), "--dry-run").code == 0


@pytest.mark.slow
@pytest.mark.parametrize("job", [["slurm.nodes=8"], ["slurm.gpus_per_node=4"]])
def test_one_line_of_advice_fits_the_whole_catalog_on_small_cards(cli, job):
    words = ["+sweep=full", *ON_40_GB, *job]
    refused = cli("submit", *words, "--dry-run")
    assert refused.code == 2 and cli("submit", *words, *advised(refused.err), "--dry-run").code == 0
    assert "slurm.nodes" not in refused.err or job != ["slurm.nodes=8"]


def test_the_plan_is_for_the_job_that_it_suggests(cli):
    words = ["plan", "model=[llama3_1_70b,paper_bloom]", "cluster.accelerator=A100-40G", "cluster.gpus_per_node=2"]
    planned = cli(*words, "slurm.gpu_type=l40s")
    # 131 GiB of weights take four cards of 40 GiB.
    assert "slurm.gpus_per_node=2 slurm.nodes=2 " in planned.out
    assert "have no estimate: paper_bloom." in planned.out
    assert "the job asks Slurm for L40S. Add cluster.accelerator=L40S." in planned.err


def test_the_cap_that_plan_names_gives_the_smaller_layout(cli):
    words = ["plan", "model=llama3_1_8b", "grid.batch_size=[1,64,256]", "grid.prompt_tokens=[128,32768]", *JSON]
    cap = re.search(r"grid.max_batch_tokens=\d+", cli(*words).err)[0]
    assert cli(*words, cap).json[0]["gpus"] == 1


@pytest.mark.vllm
def test_data_parallel_replicas_are_reserved_and_priced(cli):
    words = ["model=qwen3_8b", "model.qwen3_8b.engine.data_parallel_size=3", "cluster.accelerator=H100"]
    (row,) = cli("plan", "+sweep=load", "load.rate=2", *words, *JSON).json
    assert (row["tp"], row["gpus"]) == (1, 3)
    assert row["estimated_usd"] == pytest.approx(3 * 6.88 * row["estimated_s"] / 3600)
    assert (
        "needs 3 GPUs" in cli("submit", "+sweep=load", "load.rate=2", *words, "slurm.gpus_per_node=2", "--dry-run").err
    )
    assert "a probe calibrates one" in cli("plan", "+sweep=serving", *words).err
