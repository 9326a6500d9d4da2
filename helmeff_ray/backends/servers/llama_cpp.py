"""llama.cpp's llama-server, on a GGUF file or a hub repository of them."""

import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from helmeff_ray.errors import InputError
from helmeff_ray.specs import EngineSpec, ServerSpec

if TYPE_CHECKING:
    from helmeff_ray.backends.servers.launch import Launch, Site
    from helmeff_ray.sweep.target import Target

_PROGRAM = "llama-server"
_VERSION_TIMEOUT_S = 60


def _launch(site: "Site") -> "Launch":
    from helmeff_ray.backends.protocol import Engine
    from helmeff_ray.backends.servers.launch import Launch, as_flags

    if shutil.which(_PROGRAM) is None:
        raise InputError(f"{_PROGRAM} is not on the PATH")
    target, model = site.target, str(site.target.id)
    options = {
        "model" if _is_file(model) else "hf_repo": model,
        "alias": site.model_name,
        "host": site.host,
        "port": site.port,
        "threads": site.seat.threads,
        "webui": False,
    }
    said = subprocess.run([_PROGRAM, "--version"], capture_output=True, text=True, timeout=_VERSION_TIMEOUT_S)
    version = re.search(r"version: (.+)", said.stdout + said.stderr)
    return Launch(
        [_PROGRAM, *as_flags(options | target.options_for_engine)],
        Engine("gguf", {"llama.cpp": version[1] if version else "unknown"}),
        key_variables=("LLAMA_API_KEY",),
    )


def _is_file(model: str) -> bool:
    return model.lower().endswith(".gguf")


def _model_problems(target: "Target") -> Iterator[str]:
    if target.id is None or target.weights == "random":
        yield "llama.cpp needs real weights: set id to a .gguf file, or to a hub repository of them"
    elif _is_file(target.id) and not Path(target.id).is_file():
        yield f"there is no file {target.id}"
    if target.dtype != "auto":
        yield "a GGUF file has its own type, so leave dtype out"


_ENGINE = EngineSpec(
    "llama_cpp", class_path="", holds_last_token=True, context_option="ctx_size", model_problems=_model_problems
)
SPEC = ServerSpec("llama_cpp", _ENGINE, _launch)
