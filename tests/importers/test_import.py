import csv

import pytest

import helmeff_ray
from tests.support.commands import manifest, rows, timed
from tests.support.known import grid_samples, run_of, table_of


def log(layers, tp, *results):
    arguments = {
        "num_layers": layers,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "ffn_hidden_size": 200,
        "fp16": True,
    }
    lines = [f"  {name} ........ {value}" for name, value in (arguments | {"tensor_model_parallel_size": tp}).items()]
    lines = ["------ arguments ------", *lines, " > padded vocab (size: 90) with 10 dummy tokens (new size: 100)"]
    lines += [
        f"Runtime for {{'num_input_tokens': 8, 'num_output_tokens': {o}}}: {o / 10:.3f} seconds +- 0.001"
        for o in results
    ]
    return "\r\n".join(lines) + "\r\n"


def test_each_result_of_a_log_has_the_arguments_above_it(cli, tmp_path):
    (tmp_path / "one.log").write_text(log(9, 1) + log(2, 2, 1, 2) + log(2, 2, 4, 8))
    (tmp_path / "two.log").write_text(log(3, 1, 1, 2, 4) + log(3, 4, 1, 2, 4))
    result = cli("import", tmp_path, "--out", tmp_path / "run", "--scale", "one=3")
    targets = manifest(tmp_path / "run")["targets"]
    assert list(targets) == ["one", "two/tp1", "two/tp4"] and "restarted with other arguments" in result.err
    shape = targets["one"]["settings"]["architecture"]
    assert (shape["layers"], shape["ffn"], shape["vocabulary"], targets["one"]["settings"]["tp"]) == (2, 200, 100, 2)
    first = rows(tmp_path / "run")[0]
    assert (first["runtime_s"], first["runtime_std_s"]) == pytest.approx((0.3, 0.003)) and "scaled by 3" in first[
        "caveat"
    ]


def test_a_table_with_other_headings_and_failed_requests(cli, tmp_path):
    lines = [f"x;{length};0,{length};;" for length in (11, 22, 33, 44, 55)] + ["x;;0;429;"]
    (tmp_path / "t.csv").write_text("\n".join(["Name;Length;Seconds;error;", *lines]))
    mapping = ["target=Name", "prompt_tokens=Length", "output_tokens=Length", "runtime_s=Seconds"]
    words = [word for pair in mapping for word in ("--column", pair)]
    assert cli("import", tmp_path / "t.csv", *words, "--kind", "denoised", "--out", tmp_path / "run").code == 0
    assert [(row["kind"], row["status"], row["runtime_s"]) for row in rows(tmp_path / "run")[-2:]] == [
        ("denoised", "ok", 0.55),
        ("denoised", "error", None),
    ]


@pytest.mark.parametrize(
    ("name", "content", "words", "cause"),
    [
        ("a.log", log(2, 1, 1, 2)[:-25], [], "a.log line 10: this result is cut short"),
        ("a.log", "hello\n", [], "not a Megatron log"),
        ("a.log", log(2, 1, 1), ["--scale", "b=3"], "there is no target b"),
        ("a.log", log(2, 1, 1), ["--scale", "0"], "above 0"),
        ("a.csv", "prompt_tokens,output_tokens,latency\n1,1,30", [], "--column runtime_s=HEADING"),
        ("a.csv", "prompt_tokens,output_tokens,runtime_s\n1,1,0", [], "line 2: runtime_s '0' must be above 0"),
        ("a.csv", "prompt_tokens,output_tokens,runtime_s,ttft_s\n1,1,2,300", [], "more than its runtime_s"),
        ("a.json", '{"m": {"runtime_per_output_token": 1}}', [], "a.json is not a runtime file of HELM's"),
    ],
)
def test_a_bad_file_is_named_and_leaves_no_folder(cli, tmp_path, name, content, words, cause):
    (tmp_path / name).write_text(content)
    result = cli("import", tmp_path / name, "--out", tmp_path / "run", *words)
    assert result.code == 2 and cause in result.err and not (tmp_path / "run").exists()


def test_an_import_never_joins_or_replaces_a_stored_target(cli, tmp_path):
    run = run_of(tmp_path / "run", table_of(grid_samples(0), target="a"))
    assert "already has the target a" in cli("import", f"{run}.parquet", "--out", run).err
    run_of(run, table_of(grid_samples(0), target="b"))
    assert len(timed(run)) == 160


def test_csv_keeps_text_as_text_and_comes_back_whole(cli, tmp_path):
    run = run_of(
        tmp_path / "run",
        table_of(grid_samples(0), target="=1+1", warmup=False),
        table_of(grid_samples(1), target="=1+1", warmup=True),
    )
    assert cli("export", run, "--to", "csv", "--out", tmp_path / "out").code == 0
    for name in ("trials", "cost_models"):
        with (tmp_path / f"out/{name}.csv").open(encoding="utf-8-sig") as file:
            assert {row["target"] for row in csv.DictReader(file)} == {"'=1+1"}
    helmeff_ray.import_(tmp_path / "out/trials.csv", out=tmp_path / "again")
    assert helmeff_ray.fit(tmp_path / "again")["output_token_s"] == helmeff_ray.fit(run)["output_token_s"]


@pytest.mark.slow
def test_the_papers_logs_give_whole_models_under_helms_names(cli, reference, tmp_path):
    result = cli("import", reference / "helm-efficiency/logs/a100", "--out", tmp_path)
    assert "mt_nlg: it ran 35 of the model's 105 layers" in result.err
    targets = manifest(tmp_path)["targets"]
    assert {name: one["settings"]["scale"] for name, one in targets.items() if "layers" in one["caveat"]} == {
        "mt_nlg": 3
    }
    assert [name for name, one in targets.items() if one["helm_name"].endswith("-log")] == ["gpt2"]
    estimate = cli(
        "estimate", "--from", tmp_path, "--arch", "opt_66b", "--tp", 4, "--prompt-tokens", 8, "--output-tokens", 8
    )
    assert "after the folder's name" in estimate.err and "mt_nlg: it ran 35" in estimate.err
