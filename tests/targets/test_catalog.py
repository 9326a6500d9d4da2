import pytest
import torch
import transformers

from helmeff_ray.api.prepare import targets_of
from helmeff_ray.backends.model_files import checked_config
from helmeff_ray.targets.layout import GIB, choose_layout
from helmeff_ray.targets.load_config import load_config
from tests.support.engines import GPT, LLAMA, make_target

# The open models' published counts, which are exact.
PUBLISHED = {
    "gptj_6b": 6_050_882_784,
    "gpt_neox_20b": 20_554_567_680,
    "opt_66b": 65_719_701_504,
    "bloom_176b": 176_247_271_424,
    "llama3_2_1b": 1_235_814_400,
    "llama3_1_8b": 8_030_261_248,
    "llama3_1_70b": 70_553_706_496,
    "qwen2_5_1_5b": 1_543_714_304,
    "qwen3_8b": 8_190_735_360,
    "qwen3_32b": 32_762_123_264,
    "mistral_7b": 7_248_023_552,
    "mixtral_8x7b": 46_702_792_704,
}
# What the paper's logs count on one rank. Megatron copies norms, some biases and positions to every rank.
PAPER_PER_RANK = {
    "openai_ada": 355_919_872,
    "gptj_6b": 5_853_077_504,
    "ai21_j1_large": 6_658_596_864,
    "gpt2": 9_880_674_304,
    "ai21_j1_grande": 17_084_641_280,
    "gpt_neox_20b": 20_256_509_952,
    "anthropic": 13_009_567_744,
    "opt_66b": 16_447_703_040,
    "yalm": 19_730_793_840,
    "openai_davinci": 21_855_215_616,
    "bloom": 22_065_200_640,
    "ai21_j1_jumbo": 21_909_775_104,
}


@pytest.fixture(scope="module")
def catalog():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("helmeff_ray.targets.assets.hub.model_folder", lambda *_: pytest.fail("it needs no download"))
        return {
            target.name: target for target in targets_of(load_config(["+sweep=full"])) if target.kind == "idealized"
        }


def on_meta_device(target):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**checked_config(target))
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert target.architecture.parameters == pytest.approx(count, rel=0.002)
    return count


@pytest.mark.parametrize("name", PUBLISHED)
def test_open_models_have_their_published_size(catalog, name):
    assert on_meta_device(catalog[name]) == PUBLISHED[name]


@pytest.mark.parametrize("name", PAPER_PER_RANK)
def test_the_papers_architectures_have_the_size_in_its_logs(catalog, name):
    target = catalog[f"paper_{name}"]
    shape = target.architecture
    copied = shape.hidden * (6 * shape.layers + 2 + shape.learned_positions)
    assert (on_meta_device(target) - copied) / target.tp + copied == PAPER_PER_RANK[name]


def test_mt_nlg_is_whole(catalog):
    target = catalog["paper_mt_nlg"]
    assert (target.architecture.layers, target.tp, target.pp) == (105, 8, 3)
    assert on_meta_device(target) == pytest.approx(530e9, rel=0.002)
    assert len(catalog) == len(PUBLISHED) + len(PAPER_PER_RANK) + 1


@pytest.mark.parametrize(
    ("name", "gib", "layout"),
    [
        ("llama3_1_8b", 80, (1, 1)),
        ("llama3_1_70b", 80, (2, 1)),
        ("llama3_1_70b", 40, (4, 1)),
        ("bloom_176b", 80, (8, 1)),
        ("bloom_176b", 40, (8, 2)),
    ],
)
def test_auto_picks_the_smallest_layout(catalog, name, gib, layout):
    chosen = choose_layout(catalog[name], gib * GIB, 8)
    assert (chosen.tp, chosen.pp) == layout


def test_auto_makes_room_for_the_kv_cache(cli):
    (row,) = cli("plan", "+sweep=helm", "model=llama3_1_8b", "grid.batch_size=512", "--format", "json").json
    assert row["gpus"] == 4


def test_full_on_a_laptop_points_to_the_other_sweeps(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    result = cli("+sweep=full")
    assert result.code == 2
    assert "+sweep=quick" in result.err and "+sweep=rehearsal" in result.err


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"architecture": GPT, "tp": 3}, "4 heads do not divide by tp=3"),
        ({"architecture": LLAMA, "tp": 4}, "2 key-value heads"),
        ({"architecture": LLAMA | {"intermediate_size": 351}, "tp": 2}, "351 MLP units"),
        ({"architecture": GPT, "pp": 5}, "more than its 4 layers"),
        ({"architecture": LLAMA | {"num_key_value_heads": 3}}, "do not divide into 3"),
        ({"architecture": GPT | {"n_embd": 250}}, "hidden size 250"),
        ({"architecture": LLAMA | {"model_type": "mixtral"}}, "cannot represent model_type mixtral"),
        ({"architecture": LLAMA | {"model_type": "mistral", "sliding_window": 64}}, "sliding-window"),
        ({"architecture": LLAMA | {"rope_scaling": {"rope_type": "yarn"}}}, "rotary scaling"),
        ({"architecture": {"model_type": "gpt2"}}, "needs at least"),
        ({"id": "distilbert/distilgpt2", "weights": "pretrained"}, "random weights only"),
    ],
)
def test_what_megatron_cannot_run_is_refused_before_loading(model, cause):
    with pytest.raises(ValueError, match=cause):
        make_target(backend="megatron", **model)
