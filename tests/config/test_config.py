import subprocess
import sys

import pytest

from helmeff_ray.resources import config_groups
from helmeff_ray.targets.load_config import load_config
from tests.support.commands import ROOT


def write(folder, name, text, encoding="utf-8"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text.encode(encoding))


def test_helm_is_ten_by_seven_with_ten_instances(cli):
    (row,) = cli("plan", "+sweep=helm", "--format", "json").json
    assert (row["cells"], row["trials"]) == (70, 700)


def test_lists_sweep_and_name_their_targets(cli):
    words = ["model.distilgpt2.backend=[transformers,vllm]", "model.distilgpt2.dtype=fp32,bf16"]
    rows = cli("plan", *words, "grid.batch_size=[1,2]", "grid.completions=range(1,4)", "--format", "json").json
    assert [row["target"] for row in rows] == [
        f"distilgpt2/{backend}/{dtype}" for backend in ("transformers", "vllm") for dtype in ("float32", "bfloat16")
    ]
    assert {row["cells"] for row in rows} == {9 * 2 * 3}


def test_a_hub_id_is_a_model_and_takes_settings():
    config = load_config(["model=[t5_small,Qwen/Qwen2.5-0.5B]", "model.Qwen2_5-0_5B.backend=vllm"])
    assert list(config.model) == ["t5_small", "Qwen2_5-0_5B"]
    assert config.model["Qwen2_5-0_5B"].id == "Qwen/Qwen2.5-0.5B"
    assert config.model["Qwen2_5-0_5B"].backend == ("vllm",)


@pytest.mark.parametrize("text", ["a=b", "~/runs", "résultats/é", "a,b", "007", "my runs (1)", "[::1]:6379"])
def test_awkward_text_needs_no_quoting(text):
    config = load_config([f"run_dir={text}", f"cluster.address={text}"])
    assert config.run_dir == config.cluster.address == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("verb", ["override ", ""])
def test_a_users_files_work_as_windows_saves_them(tmp_path, encoding, verb):
    folder = tmp_path / "my conf, é"
    sweep = f"# @package _global_\n# café\ndefaults:\n  - {verb}/model: [mine]\ngrid:\n  prompt_tokens: [7]\n"
    write(folder, "sweep/nightly.yaml", sweep.replace("\n", "\r\n"), encoding)
    write(folder, "model/mine.yml", "mine:\r\n  id: distilbert/distilgpt2\r\n", encoding)
    config = load_config(["+sweep=nightly"], folder)
    assert list(config.model) == ["mine"]
    assert config.grid.prompt_tokens == (7,)


def test_a_file_named_on_the_command_line_wins_over_the_sweep():
    config = load_config(["+sweep=rehearsal", "grid=helm", "model=gpt2"])
    assert (config.grid.size, list(config.model)) == (70, ["gpt2"])


BAD_WORDS = [
    ("grid.concurrency=[1,4]", "load.concurrency"),
    ("grid.extra=[{prompt_tokens:8,output_tokens:2,concurrency:2}]", "load.concurrency"),
    ("+sweep=ful", "Did you mean full?"),
    ("quick", "+sweep=NAME"),
    ("grid.prompt_token=5", "Did you mean prompt_tokens?"),
    ("model.distilgpt2.backnd=vllm", "Did you mean backend?"),
    ("model.distilgpt2.backend=vlm", "Did you mean vllm?"),
    ("model.distilgpt2.backend=no.such.Class", "Cannot import the backend"),
    ("model.distilgtp2.dtype=fp32", "this sweep has: distilgpt2"),
    ("model.backend=vllm", "model.NAME.backend"),
    ("model=distilgtp2", "Did you mean distilgpt2?"),
    ("model=./nowhere", "no folder"),
    ("model.distilgpt2.tokenizer=ai21/j1", "tokenizer=huggingface/gpt2"),
    ("model.distilgpt2.tp=2", "one device"),
    ("model.distilgpt2.engine.dtype=half", "model.distilgpt2.dtype"),
    ("grid.prompt_tokens=[-4]", "greater than or equal to 1, not -4"),
    ("grid.output_tokens=[1.5]", "integer"),
    ("grid.output_tokens=[]", "1 to 1,024 values"),
    ("grid.prompt_tokens=99999999999", "10000000"),
    ("grid.prompt_tokens=range(1,1000000000000)", "1,024"),
    ("grid.prompt_tokens=range(1,1000) grid.output_tokens=range(1,1000)", "limit is 10,000"),
    ("grid.prompt_tokens=range(1,100) sampling.repeats=1000000", "limit is 10,000,000"),
    ("grid.prompt_tokens=[1,2", "brackets"),
    ("grid.prompt_tokens=5000", "context of 1024 tokens"),
    ("sampling.repeats=true", "integer"),
    ("seed=${nope}", "nope"),
    ("prompts.source=files prompts.path=nowhere.txt", "nowhere.txt"),
    ("cluster.address=127.0.0.1:1", "Cannot join"),
    ("--config-dir nowhere", "no folder nowhere"),
    ("--format xml", "invalid choice"),
    ("fit nowhere", "nowhere does not exist"),
    ("run_dir=/dev/null/run", "Cannot use"),
]


@pytest.mark.parametrize(("words", "cause"), BAD_WORDS)
def test_bad_input_exits_2_names_its_cause_and_leaves_nothing(cli, words, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli(*words.split())
    assert result.code == 2
    assert cause in result.err
    assert len(result.err.splitlines()) <= 4
    assert not list(tmp_path.glob("results/*"))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("sweep/mine.yaml", "grid:\n  a: [1, 2\nb: 3\n", "sweep/mine.yaml"),
        ("sweep/mine.yaml", "defaults:\n  - override /model: [gpt2]\nsampling:\n  repeat: 3\n", "sampling.repeat"),
        ("sweep/mine.yaml", "defaults:\n  - override /model: [absent]\n", "model/absent"),
        ("sweep/mine.yaml", "- 1\n- 2\n", "error"),
        ("sweep/mine.yaml", "seed: 1\nseed: 2\n", "duplicate key"),
        ("sweep/full.yaml", "seed: 1\n", "name of a built-in"),
    ],
)
def test_a_bad_file_is_named(cli, tmp_path, name, text, cause):
    write(tmp_path, name, text)
    result = cli("plan", "+sweep=mine", "--config-dir", tmp_path)
    assert result.code == 2
    assert cause in result.err
    assert "helmeff-conf-" not in result.err
    assert len(result.err.splitlines()) <= 4


def test_a_missing_extra_says_how_to_install_it(cli, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    result = cli("model.distilgpt2.backend=vllm")
    assert result.code == 2
    assert "helmeff_ray[vllm]" in result.err


def test_help_lists_the_groups_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "helmeff_ray", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    assert all(name in result.stdout for names in config_groups().values() for name in names)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert not imported & {"ray", "torch", "hydra", "pyarrow", "numpy", "pydantic"}
