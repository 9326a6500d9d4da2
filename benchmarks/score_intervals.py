"""How often a score's interval holds the truth, and how often equal variants are called different. Simulated."""

import numpy as np

from helmeff_ray.comparisons.score_intervals import Sample, Stratum, difference, interval_of

DRAWS = 2000
# Instances in each scenario.
SIZES = {"9 instances": [9], "100 instances": [100], "4 unequal subjects": [10, 30, 100, 200], "57 of 20": [20] * 57}
# The share of instances on which a variant answers anew.
REDRAWN = 0.2


def sample(strata: list[np.ndarray]) -> Sample:
    return Sample({key: Stratum(1, dict(enumerate(own.astype(float)))) for key, own in enumerate(strata)}, True)


def main() -> None:
    rng = np.random.default_rng(0)
    print("| Instances | Right or wrong: held | Partial credit: held | Equal variants called different |")
    print("|---|---|---|---|")
    for name, sizes in SIZES.items():
        held, held_partial, different = 0, 0, 0
        for _ in range(DRAWS):
            shares = rng.uniform(0.1, 0.95, len(sizes))
            subjects = list(zip(shares, sizes, strict=True))
            base = [rng.random(size) < share for share, size in subjects]
            anew = [rng.random(size) < share for share, size in subjects]
            variant = [np.where(rng.random(len(old)) < REDRAWN, new, old) for old, new in zip(base, anew, strict=True)]
            low, high = interval_of(sample(base))
            held += low <= shares.mean() <= high
            low, high = interval_of(sample([rng.beta(2 * share, 2 * (1 - share), size) for share, size in subjects]))
            held_partial += low <= shares.mean() <= high
            different += not difference(sample(base), sample(variant)).is_noise
        print(f"| {name} | {held / DRAWS:.1%} | {held_partial / DRAWS:.1%} | {different / DRAWS:.1%} |")


if __name__ == "__main__":
    main()
