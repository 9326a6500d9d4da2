import pyarrow as pa

from helmeff_ray.cli.views import sweeps


def test_a_table_cut_to_one_batch_size_shows_the_worst_fit_error():
    times = {"first_token_s": 0.1, "first_token_high_s": 0.11, "output_token_s": 0.01, "output_token_high_s": 0.011}
    same = {"target": "m", "state": "done", "completions": 1, "failure_rate": 0.0, "trials": 9} | times
    rows = [
        same | {"batch_size": size, "prompt_tokens": prompt, "fit_error": error}
        for size, error in ((1, 0.0), (8, 0.21), (32, None))
        for prompt in (16, 64, 256, 512, 1024)
    ]
    view = sweeps.run(pa.Table.from_pylist(rows, metadata={"under_load": "[]", "run_dir": "run"}))
    assert [(row["prompt"], row["fit error"]) for row in view.rows] == [("16", "21%"), ("1024", "21%")]
