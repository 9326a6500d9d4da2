"""The page's script against `predict`, and against the plain HTML that the page comes with."""

import functools
import json
import re

import numpy as np
import pytest

import helmeff_ray
from helmeff_ray import units
from helmeff_ray.errors import InputError
from helmeff_ray.models.fits.idealized import fit_idealized
from helmeff_ray.reporting import calculator
from helmeff_ray.reporting.answers import Request
from tests.reporting.runs import page_of, target
from tests.support.devices import to_multiple
from tests.support.known import grid_samples, run_of, table_of, truth

pytestmark = pytest.mark.browser
LENGTHS = [(1, 0), (300, 17), (1024, 64), (9000, 3000)]


@functools.cache
def predicted(run, request):
    names = ("prompt_tokens", "output_tokens", "batch_size", "completions")
    try:
        return helmeff_ray.predict(run, **dict(zip(names, request, strict=True))).to_pylist()
    except InputError:
        return []


@pytest.mark.parametrize(
    ("run", "axes"),
    [
        ("layouts", [(1, 1), (3, 1), (1, 5), (4, 2)]),
        ("batches", [(1, 1), (6, 1), (12, 1), (24, 1), (100, 1), (8, 2)]),
        ("by_helms_method", [(1, 1), (1, 2), (2, 1)]),
        ("tied", [(1, 1)]),
        ("crowded", [(1, 1)]),
    ],
)
def test_the_script_answers_as_predict_does(tab, request, run, axes):
    run = request.getfixturevalue(run)
    tab.open(run / "report.html")
    for asked in [Request(*lengths, *both) for lengths in [*LENGTHS, (512, 512)] for both in axes]:
        shown = tab.evaluate(f"ask({json.dumps(asked._asdict())}).answers.map((one) => ({{...one, target: null}}))")
        for ours, theirs in zip(shown, predicted(run, asked), strict=True):
            figures = [ours[name] for name in ("runtime", "low", "high", "cost", "energy")]
            columns = ("runtime_s", "low_s", "high_s", "cost_usd", "energy_j")
            assert figures == [theirs[name] and pytest.approx(theirs[name]) for name in columns], asked
            assert ours["extrapolated"] == theirs["extrapolated"]


def test_the_script_allows_for_hidden_steps_and_unseen_slopes(tab, layouts):
    def padded(prompt, output):
        return truth(to_multiple(256)(prompt), output)

    surface = fit_idealized(grid_samples(0, 0.005, model=padded, prompts=(16, 256, 512, 513, 1024)))
    assert any(surface.hidden_step_s) and surface.unseen_slopes
    requests = [[1, 1], [300, 1], [500, 8], [513, 8], [1000, 64], [9000, 3000]]
    tab.open(layouts / "report.html")
    shown = tab.evaluate(f"{requests}.map((request) => onSurface({surface.model_dump_json()}, ...request).margin)")
    assert shown == pytest.approx(surface.predict(*np.array(requests, float).T).margin_s)


def test_figures_are_written_as_in_the_terminal(tab, layouts):
    values = [0, 1.234e-5, 0.0994, 0.0996, 0.9996, 7.77, 179.4, 181, 7300, 359_000, 4.56e7, 1.23e12]
    tab.open(layouts / "report.html")
    for name in ("figure", "duration", "percent", "dollars", "energy"):
        assert tab.evaluate(f"{values}.map({name})") == list(map(getattr(units, name), values))
    tab.set(prompt=10_000_000, output=10_000_000)
    assert re.fullmatch(r"[\d,]+ h ±\d+%", tab.table("answers")[0]["Runtime"])
    assert tab.table("answers")[0]["Energy"].endswith(" kWh")


def first_screen(tab):
    parts = [tab.text(f"#{name}") for name in ("headline", "verdict", "caveats", "refusals", "extrapolation")]
    return parts, tab.table("answers")


@pytest.mark.parametrize(
    ("run", "asked"),
    [
        ("layouts", Request(9000, 0, 4, 2)),
        ("batches", Request(300, 17)),
        ("by_helms_method", None),
        ("crowded", None),
    ],
)
def test_without_scripts_the_verdict_and_table_are_the_same(tab, request, tmp_path, monkeypatch, run, asked):
    run = request.getfixturevalue(run)
    if asked:
        monkeypatch.setattr(calculator, "opening_request", lambda _: asked)
    page = page_of(run, out=tmp_path / "page.html")
    with_scripts = first_screen(tab.open(page))
    assert not tab.text("#needs-script")
    # As a mail preview leaves it.
    (tmp_path / "plain.html").write_text(re.sub(r"(?s)<script.*</script>", "", page.read_text()))
    tab.visit((tmp_path / "plain.html").as_uri(), 1280)
    assert first_screen(tab) == with_scripts and tab.text("h1")
    assert "need JavaScript" in tab.text("#needs-script") and all(tab.each("#calculator input", "one.disabled"))


def test_an_older_browser_draws_everything(tab, layouts, tmp_path):
    newer = ["Map.groupBy", "Object.groupBy", *(f"Array.prototype.{name}" for name in ("toSorted", "toReversed"))]
    removal = "".join(f"delete {name};" for name in newer)
    (tmp_path / "old.html").write_text(
        (layouts / "report.html").read_text().replace("<body>", f"<body><script>{removal}</script>", 1)
    )
    assert tab.open(tmp_path / "old.html").evaluate("typeof Map.groupBy") == "undefined"
    assert tab.charts() == {"ranking", "by-output", "by-prompt", "residuals", "by-batch", "by-completions", "by-gpus"}


def test_the_first_screen_answers_and_shows_the_price(tab, layouts):
    tab.open(layouts / "report.html")
    assert tab.text("h1") == "m/tp2 is fastest; m/tp1 is cheapest"
    assert "more than the 95% margin" in tab.text("#verdict")
    (priced,) = helmeff_ray.predict(layouts, target="m/tp2", prompt_tokens=1, output_tokens=1).to_pylist()
    hourly = units.dollars(3600 * priced["cost_usd"] / priced["gpu_s"])
    assert tab.table("answers")[0]["Price"] == f"{hourly} a GPU-hour"
    assert tab.text("#ranking .key") == "■idealized"
    tab.set(prompt=9000)
    assert "(extrapolated)" in tab.text("h1") and tab.table("answers")[0]["Target"] == "m/tp2 *"


def test_what_is_no_request_clears_the_verdict_and_leaves_the_picker_working(tab, layouts):
    tab.open(layouts / "report.html")
    for wrong in ("", 0, 20_000_000, 1.5):
        tab.set(prompt=256)
        assert "fastest" in tab.text("h1")
        tab.set(prompt=wrong)
        assert tab.text("#verdict") == "Prompt tokens takes a whole number from 1 to 10,000,000."
        assert "fastest" not in tab.text("h1") and not tab.table("answers")
        assert not tab.charts() & {"ranking", "by-batch", "by-gpus"}
    tab.click("#picker .chip:nth-of-type(2) button")
    assert len(tab.texts("#by-output .key li")) == 1
    tab.set(prompt="")
    tab.click("#prompt")
    tab.press("300")
    assert "For 300 prompt" in tab.text("#verdict")


def test_a_run_without_batch_size_one_opens_on_a_measured_batch_and_says_so(tab, batches):
    tab.open(batches / "report.html")
    assert tab.texts("#calculator label") and tab.each("#batch_size", "one.value") == ["8"]
    for place in ("#verdict", "#ranking .subtitle", "#by-output .subtitle", "#by-prompt .subtitle"):
        assert "in a batch of 8" in tab.text(place)
    assert [row["Batch"] for row in tab.table("summaries")] == ["8", "8", "4"]
    tab.set(batch_size=1)
    with pytest.raises(InputError) as refusal:
        helmeff_ray.predict(batches, target="only-eight", prompt_tokens=512, output_tokens=64)
    assert tab.text("#refusals") == str(refusal.value)
    assert [row["Target"] for row in tab.table("answers")] == ["wide *", "padded *"]
    assert not any(trace["x"] for trace in tab.traces("by-output") if trace["mode"] == "markers")


def test_only_close_targets_are_level(tab, tmp_path):
    tables = [target("quick", noise=0.01), target("twin", noise=0.01), target("slow", 3.4, noise=0.01)]
    tab.open(page_of(run_of(tmp_path / "run", *tables)))
    assert tab.text("h1") == "quick and twin are level on speed"
    # So far out, even a target that takes 3.4 times as long lies within the margin.
    tab.evaluate("data.targets.splice(1, 1)")
    tab.set(prompt=10_000_000, output=1)
    assert tab.table("answers")[1]["× fastest"] == "3.40×"
    assert tab.text("h1") == "quick (extrapolated) and slow (extrapolated) are too uncertain to rank on speed"


def test_a_run_in_which_nothing_could_be_fitted_says_why(tab, tmp_path):
    run = run_of(tmp_path / "run", table_of(grid_samples(0, repeats=1, prompts=[16], outputs=[1])))
    tab.open(page_of(run))
    assert "No target has an answer" in tab.text("h1") and "1 good trial" in tab.text("#refusals")
    assert not tab.charts() and not tab.text("#growth")
