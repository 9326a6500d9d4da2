"""A user's own command. Its words reach the program as they are, through no shell."""

import re

from helmeff_ray.backends.protocol import Engine
from helmeff_ray.backends.servers.launch import Launch, Site, as_flags
from helmeff_ray.errors import InputError
from helmeff_ray.targets.specs import EngineSpec, ServerSpec


def launch(site: Site) -> Launch:
    target, seat = site.target, site.seat
    assert target.served is not None
    command = target.served.command
    if seat.nodes > 1 and not any("{node_rank}" in word for word in command):
        raise InputError("its GPUs are on several nodes, and its command has no {node_rank}")
    values = {
        "host": site.host,
        "port": site.port,
        "model": target.id or target.model,
        "name": site.model_name,
        "tp": target.tp,
        "pp": target.pp,
        "gpus": target.ranks,
        "nodes": seat.nodes,
        "node_rank": site.node_rank,
        "master_host": seat.master_host,
        "master_port": seat.master_port,
        "key": target.served.key,
    }
    # Braces that are not a known placeholder, such as those of JSON, are left as they are.
    words = [re.sub(r"\{(\w+)\}", lambda found: str(values.get(found[1], found[0])), word) for word in command]
    return Launch(
        [*words, *as_flags(target.options_for_engine)],
        Engine("unknown"),
        key_variables=("VLLM_API_KEY", "LLAMA_API_KEY"),
        variables={"VLLM_NO_USAGE_STATS": "1"},
    )


SPEC = ServerSpec("command", EngineSpec("command", class_path=""), f"{__name__}:launch", spans_nodes=True)
