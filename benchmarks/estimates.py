"""`estimate`, leaving one architecture out at a time.

python -m benchmarks.estimates [a100] [vllm] [h200] [here]
"""

import logging
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import helmeff_ray
from helmeff_ray.backends.machine import this_machine
from helmeff_ray.models.estimates.calibration import Calibration
from helmeff_ray.models.estimates.stacks import calibrate, fitted_targets
from helmeff_ray.store.run import Run
from tests.support import reference

# Layers, hidden size, key-value heads per 4 heads, MLP units per hidden unit, and vocabulary.
SHAPES = [
    (4, 256, 4, 3, 8000),
    (8, 256, 1, 4, 32000),
    (4, 512, 2, 3, 16000),
    (12, 512, 4, 2, 4000),
    (6, 768, 1, 3, 32000),
    (3, 1024, 4, 3, 8000),
    (8, 1024, 2, 2, 16000),
]


def left_out_intervals(calibration, device):
    """For every cell, whether an estimate made without its architecture holds it, and that estimate's margin."""
    inside, margins = [], []
    for target in calibration.targets:
        others = [other for other in calibration.targets if other.model.shape != target.model.shape]
        without = Calibration(others, device)
        for sequences in np.unique(target.cells.sequences):
            prompt, output, _, seconds = target.cells.where(target.cells.sequences == sequences)
            answer = without.predict(target.model, prompt, output, sequences)
            inside += list((answer.low_s <= seconds) & (seconds <= answer.high_s))
            margins += list(answer.margin_s / answer.runtime_s)
    return inside, margins


def show(title, run_dirs):
    stack = calibrate(fitted_targets(map(Run.open, run_dirs)))
    errors = {name: np.abs(np.expm1(values)) for name, values in stack.calibration.left_out.items()}
    every = np.concatenate(list(errors.values()))
    inside, margins = left_out_intervals(stack.calibration, stack.example.device)
    print(
        f"{title}: mean error {every.mean():.1%}, median {np.median(every):.1%}, "
        f"{np.mean(inside):.0%} in the interval, whose median margin is {np.median(margins):.0%}"
    )
    print("  " + ", ".join(f"{name} {values.mean():.0%}" for name, values in errors.items()))


def a100(folder):
    show("13 A100 logs", [reference.import_a100(folder / "run")])


def vllm(folder):
    show("vLLM table", [reference.import_vllm_table(folder / "run")])


def h200_runs(folder):
    """Copies of the five GPT-style runs, since reading a run may write its fit."""
    runs = reference.folder() / "h200"
    sources = [*sorted(runs.glob("architectures/paper_*")), runs / "gptj_fixed"]
    for source in sources:
        for file in filter(Path.is_file, source.rglob("*")):
            # File by file, so that the copy of a read-only folder can be written to.
            copy = folder / source.name / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    return [folder / source.name for source in sources]


def h200(folder):
    show("5 H200 runs", h200_runs(folder))


def here(folder):
    """Random-weight Llama-style models through transformers, on this machine's GPU or CPU."""
    machine = this_machine()
    wider, deeper, prompts = (6, 3, "[16,512,2048,4096]") if machine.gpu else (1, 1, "[8,64,256]")
    for index, (layers, hidden, kv_share, mlp, vocabulary) in enumerate(SHAPES):
        hidden, heads = hidden * wider, hidden * wider // (128 if machine.gpu else 64)
        fields = {
            "model_type": "llama",
            "num_hidden_layers": layers * deeper,
            "hidden_size": hidden,
            "num_attention_heads": heads,
            "num_key_value_heads": heads * kv_share // 4,
            "intermediate_size": hidden * mlp,
            "vocab_size": vocabulary * (4 if machine.gpu else 1),
            "max_position_embeddings": 8192,
        }
        model = [f"model.l{layers * deeper}_h{hidden}.architecture.{key}={value}" for key, value in fields.items()]
        grid = [f"grid.prompt_tokens={prompts}", "grid.output_tokens=[1,8]", "sampling.repeats=4"]
        overrides = ["~model.distilgpt2", *model, *grid, f"run_dir={folder}/{index}"]
        helmeff_ray.run(*overrides, "cluster.executor=local")
    show(f"measured on {machine.gpu or machine.cpu}", sorted(folder.iterdir()))


if __name__ == "__main__":
    logging.disable()
    for name in sys.argv[1:] or ["a100", "vllm", "h200", "here"]:
        with tempfile.TemporaryDirectory() as temporary:
            globals()[name](Path(temporary))
