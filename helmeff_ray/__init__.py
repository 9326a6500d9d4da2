"""How long an LLM request takes, and what it costs. Each verb of the command line is a function here."""

import importlib
from typing import TYPE_CHECKING, Any

from helmeff_ray.errors import InputError, Stopped

if TYPE_CHECKING:
    from helmeff_ray.api.exported import (
        capacity,
        compare,
        doctor,
        estimate,
        export,
        fetch,
        fit,
        hardware,
        import_,
        plan,
        predict,
        report,
        run,
        simulate,
        stages,
        status,
        submit,
        tradeoff,
        utilization,
    )
    from helmeff_ray.backends.protocol import Backend, DoesNotFit, Engine, Generation, Seat
    from helmeff_ray.targets.cells import Cell
    from helmeff_ray.targets.target import Target

__all__ = [
    "Backend", "Cell", "DoesNotFit", "Engine", "Generation", "InputError", "Seat", "Stopped", "Target", "capacity",
    "compare", "doctor", "estimate", "export", "fetch", "fit", "hardware", "import_", "plan", "predict", "report",
    "run", "simulate", "stages", "status", "submit", "tradeoff", "utilization",
]  # fmt: skip

# What a backend of the user's own is handed, gives back and raises, by its module.
_BACKEND_TYPES = dict.fromkeys(("Backend", "DoesNotFit", "Engine", "Generation", "Seat"), "backends.protocol")
_BACKEND_TYPES |= {"Cell": "targets.cells", "Target": "targets.target"}


def __getattr__(name: str) -> Any:
    # Imported on first use: Ray, SciPy and Hydra would otherwise delay --help by seconds.
    if name in _BACKEND_TYPES:
        return getattr(importlib.import_module(f"helmeff_ray.{_BACKEND_TYPES[name]}"), name)
    if name in __all__:
        from helmeff_ray.api.results import for_python

        function = getattr(importlib.import_module(f"helmeff_ray.api.{name}"), name)
        return globals().setdefault(name, for_python(function))
    raise AttributeError(f"module 'helmeff_ray' has no attribute {name!r}")
