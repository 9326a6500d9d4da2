import argparse

from helmeff_ray.cli.flags.common import (
    ARCH,
    Pairs,
    add_columns,
)


def add_flags(importing: argparse.ArgumentParser) -> None:
    importing.add_argument(
        "paths", nargs="+", metavar="PATH", help="run folders, tables, logs, other tools' results, or HELM's runs"
    )
    importing.add_argument("--out", required=True, metavar="RUN")
    importing.add_argument(
        "--kind", choices=("idealized", "denoised"), help="by default idealized; an endpoint's times denoised"
    )
    importing.add_argument("--device", metavar="NAME", help="the GPU, for prices and peaks")
    importing.add_argument("--scale", action=Pairs, const="", metavar="[TARGET=]FACTOR", help="multiply runtimes")
    importing.add_argument("--gpus", action=Pairs, const="", metavar="[TARGET=]COUNT", help="how many to charge for")
    importing.add_argument("--arch", action=Pairs, const="", metavar="[TARGET=]CONFIG", help=ARCH)
    importing.add_argument("--target", metavar="NAME", help="the name of each file's one target")
    importing.add_argument("--kv-cache-tokens", type=int, metavar="N", help="what the server's KV cache holds")
    importing.add_argument("--max-sequences", type=int, metavar="N", help="how many requests it runs at once")
    importing.add_argument("--step-tokens", type=int, metavar="N", help="how many tokens it takes in one step")
    for flag, metavar in (("--prompt-tokens", "P"), ("--output-tokens", "O"), ("--batch-size", "B")):
        importing.add_argument(flag, type=int, metavar=metavar, help="what `vllm bench latency` timed")
    add_columns(importing)
