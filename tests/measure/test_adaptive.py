import numpy as np
import pytest

import helmeff_ray
from helmeff_ray.api.prepare import targets_of
from helmeff_ray.measure.sampling.policies import policy_for
from helmeff_ray.models.cost.model_file import load_models
from helmeff_ray.models.fits.idealized import fit_idealized
from helmeff_ray.models.fits.samples import Samples
from helmeff_ray.store.run import Run
from helmeff_ray.targets.history import History
from helmeff_ray.targets.load_config import load_config
from helmeff_ray.targets.measurement import Measurement, Status
from tests.support import reference as public
from tests.support import stand_in
from tests.support.commands import rows, timed
from tests.support.known import grid_samples, run_of, table_of, truth


def sample(model, noise=0.001, first_visit=1.0):
    """Adaptive sampling of a known device, in virtual time. Returns its trials, and its error over the grid."""
    grid = ["grid.prompt_tokens=range(32,2049,32)", "grid.output_tokens=[1,4,8,16,64]", "sampling.repeats=50"]
    config = load_config([*stand_in.only(), *grid, "sampling=adaptive"])
    (target,) = targets_of(config)
    policy, chance, trials = policy_for(target, config, History()), np.random.default_rng(0), []
    policy.restart()
    while policy.peek():
        trial = policy.take()
        cold = all(earlier.cell != trial.cell for earlier, _ in trials)
        seconds = model(*trial.cell[:2]) * chance.lognormal(0, noise) * (first_visit if cold else 1)
        policy.record(trial, Measurement(Status.OK, runtime_s=seconds))
        trials.append((trial, seconds))
    assert policy.finished
    measured = np.array([(*trial.cell[:2], seconds, np.nan, np.nan) for trial, seconds in trials if not trial.warmup])
    cells = np.array([cell[:2] for cell in target.cells], float).T
    answer = fit_idealized(Samples(*measured.T)).predict(*cells)
    assert not answer.extrapolated.any()
    return [trial for trial, _ in trials], np.abs(answer.runtime_s / model(*cells) - 1)


def test_a_smooth_device_takes_few_cells():
    trials, errors = sample(truth)
    assert len({trial.cell.prompt_tokens for trial in trials}) <= 17 and len(trials) < 60 and errors.max() < 0.005


def test_a_step_in_prefill_is_found_to_the_length():
    trials, errors = sample(lambda prompt, output: truth(prompt, output) + 0.03 * (prompt > 1100))
    lengths = {trial.cell.prompt_tokens for trial in trials}
    assert {1088, 1120} <= lengths and len(lengths) < 35 and errors.max() < 0.01


def test_decode_that_slows_with_context_is_measured_more():
    def slowing(prompt, output):
        return truth(prompt, output) + (output - 1) * 5e-6 * np.maximum(prompt + output / 2 - 1200, 0)

    trials, errors = sample(slowing)
    assert (
        len({trial.cell.prompt_tokens for trial in trials if trial.cell.output_tokens > 1}) > 4 and errors.mean() < 0.01
    )


def test_noise_brings_more_repeats_by_itself():
    trials, errors = sample(truth, noise=0.03)
    assert len(trials) > 3 * len(sample(truth)[0]) and errors.mean() < 0.012


def test_shapes_are_warmed_only_where_first_visits_are_slower():
    def cold_cells(trials):
        return {trial.cell for trial in trials} - {trial.cell for trial in trials if trial.warmup}

    trials, errors = sample(truth, first_visit=3)
    assert not cold_cells(trials) and errors.max() < 0.005
    assert len(cold_cells(sample(truth)[0])) > 10


@pytest.mark.usefixtures("shared_ray")
@pytest.mark.cluster
def test_it_runs_on_an_engine_and_survives_a_cell_that_does_not_fit(cli, tmp_path):
    words = [*stand_in.only(sleep=False, oom_at=1920), "grid=helm", "grid.batch_size=[1,2]", "sampling=adaptive"]
    result = cli(*words, f"run_dir={tmp_path}")
    assert result.code == 0 and "out of memory" in result.err and 20 < len(timed(tmp_path)) < 80
    (row,) = helmeff_ray.predict(tmp_path, prompt_tokens=900, output_tokens=40, batch_size=2).to_pylist()
    assert row["runtime_s"] == pytest.approx(0.002 + 900e-5 + 0.039, rel=0.002) and not row["extrapolated"]


def test_a_replay_is_labelled_keeps_its_budget_and_resumes(cli, tmp_path):
    source = run_of(tmp_path / "source", table_of(grid_samples(0, 0, 1), target="m", runtime_std_s=0.004))
    run = tmp_path / "run"
    words = ["+sweep=replay", f"model.replay.source={source}", "sampling=adaptive", f"run_dir={run}"]
    result = cli(*words, "budget.minutes=0.1")
    assert result.code == 0 and "budget.minutes is spent" in result.err and "replayed from m" in result.out
    assert 5 < sum(row["runtime_s"] for row in rows(run)) <= 6
    assert cli(*words, "budget.requests=150").code == 0 and len(rows(run)) == 150
    assert cli(*words, "budget.minutes=100").code == 0
    finished = rows(run)
    assert cli(*words, "budget.minutes=100").code == 0 and rows(run) == finished
    assert all("replayed" in row["caveat"] for row in finished)
    assert np.std(
        [row["runtime_s"] for row in finished if row["prompt_tokens"] == 1024 and row["output_tokens"] == 1]
    ) == pytest.approx(0.004, rel=0.3)
    assert "not recorded" in cli(*words[:2], "grid=quick", "sampling.repeats=2", f"run_dir={tmp_path}/other").err


@pytest.mark.cluster
def test_the_papers_logs_in_a_five_hundredth_of_the_time(a100, tmp_path):
    spent, paper, errors = 0, 0, []
    for target in (model.target for model in load_models(Run.open(a100))):
        replay = [f"model.replay.source={a100}", f"model.replay.target={target}", f"run_dir={tmp_path / target}"]
        helmeff_ray.run("+sweep=replay", "sampling=adaptive", *replay)
        prompt, output, runtime = public.cells_of(a100, target)
        errors += list(
            np.abs(load_models(Run.open(tmp_path / target))[0].predict(prompt, output).runtime_s / runtime - 1)
        )
        spent, paper = spent + sum(row["runtime_s"] for row in rows(tmp_path / target)), paper + 60 * runtime.sum()
    assert paper / spent > 500 and np.mean(errors) < 0.006 and np.quantile(errors, 0.95) < 0.02
