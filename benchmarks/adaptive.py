"""Adaptive sampling against the fixed grid on a real model, and the fixed grid against itself.

python -m benchmarks.adaptive [key=value ...]
"""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np

import helmeff_ray
from helmeff_ray.models.cost.model_file import fit_run
from helmeff_ray.models.fits.columns import floats
from helmeff_ray.store.run import Run

GRID = ["grid.prompt_tokens=[8,16,32,48,64,96,128,192]", "grid.output_tokens=[1,2,4,8,16]", "sampling.repeats=10"]


def main(overrides):
    answers, seconds, cells = {"fixed": [], "adaptive": []}, {"fixed": [], "adaptive": []}, None
    for seed, policy in enumerate(["fixed", "adaptive", "adaptive", "fixed", "adaptive", "adaptive", "fixed"]):
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder)
            helmeff_ray.run(
                *GRID, "cluster.executor=local", *overrides, f"sampling={policy}", f"seed={seed}", f"run_dir={run}"
            )
            trials, (model,) = Run.open(run).trials(), fit_run(Run.open(run))
        if cells is None:
            cells = np.unique([floats(trials, "prompt_tokens"), floats(trials, "output_tokens")], axis=1)
        answers[policy].append(model.predict(*cells).runtime_s)
        seconds[policy].append(floats(trials, "runtime_s").sum())

    def apart(these, those):
        return np.mean([np.abs(one / other - 1).mean() for one in these for other in those if one is not other])

    print(
        f"{model.target} on {model.device}: fixed runs differ by {apart(answers['fixed'], answers['fixed']):.1%}, "
        f"adaptive from fixed by {apart(answers['adaptive'], answers['fixed']):.1%}, "
        f"in {np.mean(seconds['adaptive']) / np.mean(seconds['fixed']):.3f} of the time"
    )


if __name__ == "__main__":
    logging.disable()
    main(sys.argv[1:])
