import argparse

from helmeff_ray.cli.flags.common import (
    ARCH,
    Pairs,
    add_columns,
)


def add_flags(importing: argparse.ArgumentParser) -> None:
    importing.add_argument(
        "paths", nargs="+", metavar="PATH", help="run folders, tables, logs, or HELM's runs and files"
    )
    importing.add_argument("--out", required=True, metavar="RUN")
    importing.add_argument(
        "--kind", choices=("idealized", "denoised"), help="by default idealized; HELM's runs denoised"
    )
    importing.add_argument("--device", metavar="NAME", help="the GPU, for prices and peaks")
    importing.add_argument("--scale", action=Pairs, const="", metavar="[TARGET=]FACTOR", help="multiply runtimes")
    importing.add_argument("--gpus", action=Pairs, const="", metavar="[TARGET=]COUNT", help="how many to charge for")
    importing.add_argument("--arch", action=Pairs, const="", metavar="[TARGET=]CONFIG", help=ARCH)
    add_columns(importing)
