"""`vllm serve`, with the options that the in-process engine has."""

import importlib.metadata
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from helmeff_ray.backends.vllm import SPEC as ENGINE
from helmeff_ray.specs import ServerSpec, no_problems

if TYPE_CHECKING:
    from helmeff_ray.backends.servers.launch import Launch, Site

_OPTIONS = "helmeff_ray.backends.engine_options:of_vllm_server"


def _launch(site: "Site") -> "Launch":
    from helmeff_ray.backends.model_files import revision_of
    from helmeff_ray.backends.protocol import Engine
    from helmeff_ray.backends.servers.launch import Launch, as_flags
    from helmeff_ray.backends.servers.tokenizer import tokenizer_folder
    from helmeff_ray.backends.vllm.options import engine_options

    target, seat = site.target, site.seat
    options = engine_options(replace(target, begun_with={}), seat)
    model = options.pop("model")
    options |= {
        "skip_tokenizer_init": False,
        "tokenizer": str(tokenizer_folder(target)),
        # On, as in a deployment. No two prompts open alike unless a stage asks for it.
        "enable_prefix_caching": target.engine.get("enable_prefix_caching", True),
        "distributed_executor_backend": "mp" if target.ranks > 1 else "uni",
    }
    if seat.nodes > 1:
        master = {"master_addr": seat.master_host, "master_port": seat.master_port}
        options |= {"nnodes": seat.nodes, "node_rank": site.node_rank, **master}
    serving = {"host": site.host, "port": site.port, "served_model_name": site.model_name}
    front = ["--headless"] if site.node_rank else [*as_flags(serving), "--enable-prompt-tokens-details"]
    settings = target.expected_settings | {name: options[name] for name in ("max_num_batched_tokens", "max_num_seqs")}
    settings |= {"sized_for": "deployment", "revision": revision_of(target)}
    settings["cuda_graphs"] = settings["cuda_graphs"] and seat.device != "cpu"
    versions = {name: importlib.metadata.version(name) for name in ("torch", "vllm", "transformers")}
    return Launch(
        [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *front, *as_flags(options)],
        Engine(target.dtype, versions, settings),
        key_variables=("VLLM_API_KEY",),
        variables={"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"},
        limits={"step_tokens": options["max_num_batched_tokens"], "max_sequences": options["max_num_seqs"]},
    )


SPEC = ServerSpec(
    "vllm", replace(ENGINE, option_problems=no_problems, options_path=_OPTIONS), _launch, spans_nodes=True
)
