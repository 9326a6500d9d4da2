"""A Megatron log of some of a model's layers stands for the whole model, and what an import noticed stays."""

import json

import pyarrow.compute as pc
import pytest

import helmeff_ray
from helmeff_ray.store.run import Run
from tests.support.commands import manifest

RAN = "it ran 35 of the model's 105 layers"


def write_log(path, layers=35, hidden=20480, heads=128):
    arguments = {"num_layers": layers, "hidden_size": hidden, "num_attention_heads": heads, "fp16": True}
    arguments |= {"ffn_hidden_size": 4 * hidden, "tensor_model_parallel_size": 8}
    lines = ["------ arguments ------", *(f"  {name} ........ {value}" for name, value in arguments.items())]
    lines.append(" > padded vocab (size: 50257) with 943 dummy tokens (new size: 51200)")
    lines += [
        f"Runtime for {{'num_input_tokens': {p}, 'num_output_tokens': {o}}}: {p / 1000 + o / 50:.3f} seconds +- 0.001"
        for p in (100, 200, 400)
        for o in (1, 5, 10, 20)
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    return path


def answer(run_dir):
    """As it ran, this request took 0.4 s on 8 GPUs."""
    (row,) = helmeff_ray.predict(run_dir, prompt_tokens=200, output_tokens=10, gpu_usd_per_hour=3600).to_pylist()
    return row


def assert_whole(run_dir, scale=3, gpus=24):
    row = answer(run_dir)
    assert row["runtime_s"] == pytest.approx(0.4 * scale, rel=0.01)
    assert row["cost_usd"] == pytest.approx(0.4 * scale * gpus, rel=0.01)
    assert pc.max(Run.open(run_dir).trials(["runtime_s"])["runtime_s"]).as_py() == pytest.approx(0.8 * scale)
    return row["caveat"] or ""


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("mt_nlg", {}),
        ("mt_nlg", {"scale": {"mt_nlg": 3}, "gpus": {"mt_nlg": 24}}),
        ("mt_nlg", {"scale": 3}),
        ("mt_nlg", {"arch": "paper_mt_nlg", "target": "big"}),
        ("renamed", {}),
    ],
)
def test_every_way_of_asking_gives_the_whole_model_once(tmp_path, name, flags):
    helmeff_ray.import_(write_log(tmp_path / f"a100/{name}.log"), out=tmp_path / "run", **flags)
    caveat = assert_whole(tmp_path / "run")
    assert caveat.count(RAN) == caveat.count("scaled by 3") == 1


@pytest.mark.parametrize(
    ("name", "shape", "flags", "scale", "said"),
    [
        ("bloom", (35, 14336, 112), {}, 2, "35 of the model's 70 layers"),
        ("mt_nlg", (35, 20480, 128), {"scale": 1}, 1, "not the whole model's times"),
        ("mt_nlg", (35, 1024, 16), {}, 1, ""),
        ("gpt2", (24, 4096, 32), {}, 1, ""),
    ],
)
def test_only_a_part_of_a_known_model_is_scaled(tmp_path, name, shape, flags, scale, said):
    helmeff_ray.import_(write_log(tmp_path / f"{name}.log", *shape), out=tmp_path / "run", device="A100", **flags)
    caveat = assert_whole(tmp_path / "run", scale, gpus=8)
    assert said in caveat and bool(said) == bool(caveat)


def as_an_earlier_release_stored_it(tmp_path):
    run_dir = tmp_path / "run"
    helmeff_ray.import_(write_log(tmp_path / "mt_nlg.log"), out=run_dir, device="A100", scale=1)
    stored = manifest(run_dir)
    stored["targets"]["mt_nlg"]["caveat"] = None
    (run_dir / "manifest.json").write_text(json.dumps(stored))
    return run_dir


@pytest.mark.parametrize("is_old", [False, True])
def test_times_and_notes_survive_every_later_step(cli, tmp_path, is_old):
    if is_old:
        run_dir, notes = as_an_earlier_release_stored_it(tmp_path), [RAN]
    else:
        run_dir, notes = tmp_path / "run", [RAN, "after the folder's name"]
        helmeff_ray.import_(write_log(tmp_path / "a100/mt_nlg.log"), out=run_dir)
    helmeff_ray.export(run_dir, to="csv", out=tmp_path / "csv")
    helmeff_ray.import_(tmp_path / "csv", out=tmp_path / "again", scale={"mt_nlg": 3})
    helmeff_ray.import_(run_dir, out=tmp_path / "merged")
    for folder in (run_dir, tmp_path / "again", tmp_path / "merged"):
        caveat = assert_whole(folder)
        assert [caveat.count(note) for note in notes] == [1] * len(notes)
    compared = cli("compare", run_dir, tmp_path / "again", "--fail-above", 1)
    assert compared.code == 0 and all(note in compared.err for note in notes)
    # Adding to the folder stores its corrected record beside rows that are as they ran.
    helmeff_ray.import_(write_log(tmp_path / "small.log", 2, 64, 4), out=run_dir)
    assert pc.max(Run.open(run_dir).trials()["runtime_s"]).as_py() == pytest.approx(2.4)
