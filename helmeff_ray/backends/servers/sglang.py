"""SGLang's server. Run as a module, this file starts it with its key, which it takes only as a flag."""

import importlib.metadata
import importlib.util
import os
import runpy
import sys
from typing import TYPE_CHECKING, Any

from helmeff_ray.errors import InputError
from helmeff_ray.specs import EngineSpec, ServerSpec

if TYPE_CHECKING:
    from helmeff_ray.backends.servers.launch import Launch, Site
    from helmeff_ray.sweep.target import Target


def _launch(site: "Site") -> "Launch":
    from helmeff_ray.backends.model_files import model_folder, revision_of
    from helmeff_ray.backends.protocol import Engine
    from helmeff_ray.backends.servers.launch import Launch, as_flags
    from helmeff_ray.backends.servers.tokenizer import tokenizer_folder

    if importlib.util.find_spec("sglang") is None:
        raise InputError("SGLang is not installed in this environment. For one in another, give `serve` its command")
    target, seat = site.target, site.seat
    options = {
        "model_path": str(model_folder(target)),
        "tokenizer_path": str(tokenizer_folder(target)),
        "served_model_name": site.model_name,
        "load_format": "auto" if target.weights == "pretrained" else "dummy",
        "dtype": target.dtype,
        "tp_size": target.tp,
        "pp_size": target.pp,
        "host": site.host,
        "port": site.port,
        "enable_cache_report": True,
        "disable_cuda_graph": target.engine.get("cuda_graphs") is False,
    }
    if seat.nodes > 1:
        master = f"{seat.master_host}:{seat.master_port}"
        options |= {"nnodes": seat.nodes, "node_rank": site.node_rank, "dist_init_addr": master}
    versions = {found.name: found.version for found in importlib.metadata.distributions(name="sglang")}
    return Launch(
        [sys.executable, "-m", __name__, *as_flags(options | target.options_for_engine, negates=False)],
        Engine(target.dtype, versions, target.expected_settings | {"revision": revision_of(target)}),
    )


def _expected_settings(target: "Target") -> dict[str, Any]:
    options = target.engine
    return {"kv_cache_dtype": options.get("kv_cache_dtype", "auto"), "quantization": options.get("quantization")}


_ENGINE = EngineSpec(
    "sglang",
    class_path="",
    loads_models=True,
    holds_last_token=True,
    context_option="context_length",
    speculates=lambda target: bool(target.engine.get("speculative_algorithm")),
    expected_settings=_expected_settings,
)
SPEC = ServerSpec("sglang", _ENGINE, _launch, spans_nodes=True)

if __name__ == "__main__":
    from helmeff_ray.backends.servers.launch import KEY_VARIABLE

    sys.argv += ["--api-key", os.environ[KEY_VARIABLE]]
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
