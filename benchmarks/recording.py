"""How many CUDA graphs a sweep records, and how much of a drift in speed reaches its cells.

python -m benchmarks.recording

The real sampling policies drive the real cache of chains, on a device that only counts. Times are simulated.
"""

from tests.support.counted_graphs import drift_reaching_cells, play

LIMIT = 1.25
FOUR = "grid.batch_size=[1,2,4,8]"
SWEEPS = [
    ["+sweep=full"],
    ["+sweep=helm", FOUR],
    ["+sweep=full", FOUR],
    ["+sweep=helm", "grid.batch_size=[1,2,4,8,16,32,64,128]"],
    ["+sweep=helm", "grid.prompt_tokens=[16,64,256,512,1024]", "grid.output_tokens=[1,128,1024]"],
    ["+sweep=full", "sampling=adaptive"],
    ["+sweep=helm", FOUR, "sampling=adaptive"],
    ["+sweep=helm", "grid.batch_size=[1,2,4,8,16,32,64,128]", "sampling=adaptive"],
]


def main():
    for overrides in SWEEPS:
        played = play(*overrides)
        ratio = played.recorded / played.distinct
        print(" ".join(overrides))
        print(f"  {played.recorded:,} graphs for {played.distinct:,} distinct steps (planned: {played.planned:,})")
        print(f"  ratio {ratio:.2f} (target {LIMIT} or less){'' if ratio <= LIMIT else ', MISSED'}")
        if "sampling=adaptive" not in overrides:
            shares = [abs(share) for share in drift_reaching_cells(played.trials).values()]
            print(f"  a steady drift moves a cell by {sum(shares) / len(shares):.1%} of it, {max(shares):.0%} at most")


if __name__ == "__main__":
    main()
