import argparse


def add_simulate_flags(simulate: argparse.ArgumentParser) -> None:
    simulate.add_argument("run_dirs", nargs="+", metavar="RUN")


def add_capacity_flags(capacity: argparse.ArgumentParser) -> None:
    capacity.add_argument("run_dirs", nargs="+", metavar="RUN")
