"""Starts SGLang's server with its key, which it takes only as a flag, while keeping that off the command line."""

import argparse
import importlib
import os
import runpy
import sys


def _without_needless_negations(words: list[str]) -> list[str]:
    """A few of SGLang's switches have a --no- form. The others are off unless given, and would refuse that form."""
    if not any(word.startswith("--no-") for word in words):
        return words
    parser = argparse.ArgumentParser()
    importlib.import_module("sglang.srt.server_args").ServerArgs.add_cli_args(parser)
    flags = parser._option_string_actions
    needless = {f"--no-{flag[2:]}" for flag, action in flags.items() if action.const is True} - flags.keys()
    return [word for word in words if word not in needless]


if __name__ == "__main__":
    sys.argv[1:] = [*_without_needless_negations(sys.argv[1:]), "--api-key", os.environ["HELMEFF_SERVER_KEY"]]
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
