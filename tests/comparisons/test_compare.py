import json

import pytest

from helmeff_ray.comparisons.comparison import changes
from helmeff_ray.models.cost.cost_model import CostModel
from helmeff_ray.models.fits.idealized import fit_idealized
from tests.support.commands import manifest
from tests.support.known import grid_samples, run_of, table_of, truth


def model(seed, factor):
    surface = fit_idealized(grid_samples(seed, model=lambda *request: factor * truth(*request)))
    return CostModel(target="m", model="m", backend="b", kind="idealized", surfaces=[surface])


def test_a_5_percent_slow_down_is_flagged_and_no_change_is_not():
    def flagged(factor):
        runs = (changes(model(seed, 1), model(1000 + seed, factor)) for seed in range(40))
        return sum(any(change.row(2)["verdict"] == "slower" for change in run) for run in runs)

    assert flagged(1.05) >= 38 and flagged(1.0) <= 2


def test_the_gate_names_the_phase_and_what_differs(cli, tmp_path):
    def slower_decode(prompt, output):
        return truth(prompt, output) + 0.1 * 0.0102 * (output - 1)

    base = run_of(tmp_path / "base", *(table_of(grid_samples(1), target=name) for name in "ab"), device="A100")
    changed = table_of(grid_samples(2, model=slower_decode), target="a"), table_of(grid_samples(3), target="b")
    new = run_of(tmp_path / "new", *changed, device="H100")
    result = cli("compare", base, new, "--fail-above", 5, "--format", "json")
    (row,) = [row for row in result.json if row["regression"]]
    assert (result.code, row["target"], row["phase"]) == (1, "a", "decode")
    assert row["low_percent"] < 10 < row["high_percent"] and "device was A100, and is now H100" in row["differences"]
    assert cli("compare", base, new, "--fail-above", 20).code == cli("compare", base, new).code == 0
    assert cli("compare", new, base, "--fail-above", 0).code == 0
    assert cli("fit", base, "--method", "helm").code == 0
    assert "cannot gate" in cli("compare", base, new, "--fail-above", 5).err


def test_a_target_that_broke_fails_the_gate_and_strangers_are_refused(cli, tmp_path):
    base = run_of(tmp_path / "base", *(table_of(grid_samples(1), target=name) for name in "ab"))
    new = run_of(tmp_path / "new", table_of(grid_samples(1), target="a"))
    stored = manifest(new)
    stored["targets"]["b"] = stored["targets"]["a"] | {"state": "failed"}
    (new / "manifest.json").write_text(json.dumps(stored))
    result = cli("compare", base, new, "--fail-above", 5)
    assert result.code == 1 and "b: not compared" in result.err
    other = run_of(tmp_path / "other", table_of(grid_samples(1), target="c"))
    assert cli("compare", base, other).code == 2
    assert cli("compare", new, other, "--format", "json").json[0]["change_percent"] == pytest.approx(0)
