"""Denoised runtime against simulated providers with a known cost model and the noise of real endpoints.

python -m benchmarks.denoising [--seed N] [--seeds COUNT] [--imported] [KIND ...]   the sampler and fit, in virtual time
python -m benchmarks.denoising --loopback [--seed N]                                the whole product, on real sockets
"""

import argparse
import contextlib
import logging
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

import helmeff_ray
from helmeff_ray.models.cost.model_file import fit_run
from helmeff_ray.store.run import Run
from tests.support import reference
from tests.support.provider import Provider
from tests.support.virtual_provider import VirtualProvider, as_imported, curved, fitted, idle, on_grid, sampled, score

# Replicate's median queue is several seconds, so HELM's 350 requests would take half an hour. Beyond this, a
# request is as useless to a lower envelope as it would have been.
LONGEST_QUEUE_S, MOST_SLOW_DOWN = 2.0, 3.0
KINDS = {
    "plain": {},
    "late": {"late_s": 0.03},
    "speculative": {"acceptance": 0.7, "joined": True},
    "curved": {"first_token_s": curved},
    "flushed": {"flush_tokens": 20, "joined": True},
    "silent": {"silent_tokens": 1},
    "modes": {"replica": lambda number, rng: rng.choice([1.0, 1.6])},
    "changed": {"replica": lambda number, rng: 1.0 if number < 60 else 1.4},
    "renamed": {
        "replica": lambda number, rng: 0.7 if number < 15 else 1.0,
        "name": lambda number: "m-mini" if number < 15 else "m",
    },
}
# Each kind also runs on this many idle servers for each seed.
IDLE_SERVERS = 3


def endpoints():
    """By name, a function that draws one request's noise."""
    limits = [LONGEST_QUEUE_S, MOST_SLOW_DOWN]
    return {
        name: lambda rng, draws=draws: np.minimum(rng.choice(draws), limits)
        for name, draws in reference.endpoint_noise().items()
    }


def report(title, scores, requests):
    """`scores` has a list for each endpoint. An endpoint's error is its median over the seeds."""
    errors = {name: np.median([one.error for one in own]) for name, own in scores.items()}
    every = [one for own in scores.values() for one in own]
    worst = max(errors, key=errors.get)
    print(
        f"{title}, {min(requests)} to {max(requests)} requests: median error {np.median(list(errors.values())):.1%}, "
        f"{errors[worst]:.1%} on {worst}, {max(one.error for one in every):.1%} in the worst run; "
        f"{np.mean([one.covered for one in every]):.0%} in the interval, "
        f"of median half-width {np.median([one.half_width for one in every]):.1%}",
        flush=True,
    )


def in_virtual_time(kind, seeds, imported, totals=False):
    for where, noises in (("real noise", endpoints()), ("idle", {f"idle {n}": idle for n in range(IDLE_SERVERS)})):
        scores, requests = {name: [] for name in noises}, []
        for seed in seeds:
            for index, (name, noise) in enumerate(noises.items()):
                provider = VirtualProvider([seed, index], noise, **KINDS[kind])
                trials = as_imported(on_grid(provider)) if imported else sampled(provider)
                if totals:
                    index_of = trials.column_names.index("first_token_s")
                    trials = trials.set_column(index_of, "first_token_s", pa.nulls(len(trials), pa.float64()))
                scores[name].append(score(fitted(trials), provider.runtime_s))
                requests.append(len(trials))
        report(f"{kind}, {where}", scores, requests)


def on_loopback(seed, method, *overrides):
    with contextlib.ExitStack() as stack:
        run, providers = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for index, (name, noise) in enumerate(endpoints().items()):
            rng = np.random.default_rng([seed, index])
            server = Provider(0.2, 1e-4, 0.02, noise=lambda rng=rng, noise=noise: noise(rng))
            providers[name] = stack.enter_context(server)
        entries = [word for name, provider in providers.items() for word in provider.words(name=name)[1:]]
        helmeff_ray.run("+sweep=api", "~model.api", *entries, *overrides, f"run_dir={run}")
        scores = {
            model.target: [score(model, providers[model.target].runtime_s)] for model in fit_run(Run.open(run), method)
        }
        requests = np.unique(Run.open(run).trials(["target"])["target"], return_counts=True)[1]
    report(f"{method} method", scores, requests)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--imported", action="store_true", help="HELM's grid three times, without chunk times")
    parser.add_argument("--totals", action="store_true", help="as --imported, and without TTFT")
    parser.add_argument("--loopback", action="store_true")
    options = parser.parse_args()
    logging.disable()
    if options.loopback:
        on_loopback(options.seed, "default")
        on_loopback(options.seed, "helm", "sampling=fixed", "sampling.warmups=0")
        return
    for kind in options.kinds or KINDS:
        seeds = range(options.seed, options.seed + options.seeds)
        in_virtual_time(kind, seeds, options.imported or options.totals, options.totals)


if __name__ == "__main__":
    main()
