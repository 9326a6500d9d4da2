"""The Python that runs a preset's server: this one, or the one that `model.NAME.python` names."""

import json
import os
import shutil
import site
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from helmeff_ray.backends.cuda_build import build_problem
from helmeff_ray.backends.machine import Machine
from helmeff_ray.errors import InputError, describe
from helmeff_ray.targets.target import Target

_HOOKS = Path(__file__).with_name("hooks")
_TIMEOUT_S = 300
# Imports neither the server nor torch, so it takes a fraction of a second.
_DESCRIBE_INSTALLATION = """
import importlib.metadata, importlib.util, json, pathlib, runpy, sys
torch = importlib.util.find_spec("torch")
found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in sys.argv[1:]}
print(json.dumps({
    "has_server": importlib.util.find_spec(sys.argv[1]) is not None,
    "versions": {name: one.version for name, one in found.items() if one},
    "cuda": torch and runpy.run_path(str(pathlib.Path(torch.origin).with_name("version.py")))["cuda"],
}))
"""


class Python:
    def __init__(self, own_path: str | None) -> None:
        found = shutil.which(own_path) if own_path else sys.executable
        if found is None:
            raise InputError(f"its Python, {own_path}, is not a program on this machine")
        self.path, self._is_own = found, own_path is not None

    @property
    def variables(self) -> dict[str, str]:
        """The environment in which it finds our hooks, and its own libraries and programs."""
        paths = list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
        variables = {}
        if self._is_own:
            # A worker's PYTHONPATH may list our libraries, and they would hide its own.
            ours = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages())
            paths = [path for path in paths if not any(map(Path(path).is_relative_to, ours))]
            variables["PATH"] = os.pathsep.join([os.path.dirname(self.path), *os.get_exec_path()])
        return variables | {"PYTHONPATH": os.pathsep.join([str(_HOOKS), *paths])}

    def run(self, script: str, *arguments: str, variables: Mapping[str, str] | None = None) -> Any:
        """The JSON in the last line that the script prints."""
        environment = os.environ | self.variables | dict(variables or {})
        try:
            done = subprocess.run(
                [self.path, "-c", script, *arguments], capture_output=True, env=environment, timeout=_TIMEOUT_S
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise InputError(f"its Python, {self.path}, does not run: {describe(error)}") from error
        try:
            return json.loads(done.stdout.splitlines()[-1])
        except (IndexError, ValueError):
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it is not a Python"
            raise InputError(f"its Python, {self.path}, failed: {cause}") from None

    def checked_versions(self, target: Target, machine: Machine | None = None) -> dict[str, str]:
        """Raises InputError if it lacks the target's server, or if its torch cannot use the machine's GPU."""
        assert target.served is not None
        packages = target.served.spec.packages
        found = self.run(_DESCRIBE_INSTALLATION, *packages)
        if not found["has_server"]:
            advice = f"Set model.{target.model}.python to a Python that has it"
            raise InputError(f"{packages[0]} is not installed for {self.path}. {advice}")
        if machine and machine.driver and (problem := build_problem(machine, found["cuda"])):
            raise InputError(f"in {self.path}, {problem}" if self._is_own else problem)
        return found["versions"]
