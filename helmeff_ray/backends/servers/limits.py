"""What a running server says of itself. Each engine has a page of its own for that, and most lack the others'."""

import http.client
import json
import re
import urllib.error
import urllib.request
from typing import Any, NamedTuple

from helmeff_ray.targets.dialect import dig

_TIMEOUT_S = 5
_MOST_BYTES = 2**24


class Page(NamedTuple):
    # The HTTP status, or 0 if the server did not answer.
    status: int
    text: str = ""

    @property
    def json(self) -> Any:
        try:
            return json.loads(self.text)
        except ValueError:
            return None


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """Following a redirect would send the API key to another address."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def get(url: str, key: str | None, timeout_s: float = _TIMEOUT_S) -> Page:
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {key}"} if key else {})
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirect)
        with opener.open(request, timeout=timeout_s) as reply:
            return Page(reply.status, reply.read(_MOST_BYTES).decode(errors="replace"))
    except urllib.error.HTTPError as error:
        return Page(error.code)
    except (OSError, http.client.HTTPException):
        return Page(0)


def stated_limits(origin: str, key: str | None) -> dict[str, int]:
    """The fields of `ServerLimits`, and `context_tokens`."""
    models = dig(get(f"{origin}/v1/models", key).json, "data")
    context = dig(models[0], "max_model_len") if isinstance(models, list) and len(models) == 1 else None
    found = {"context_tokens": context} | (
        _of_vllm(origin, key) or _of_sglang(origin, key) or _of_llama_cpp(origin, key)
    )
    return {name: value for name, value in found.items() if type(value) is int and value > 0}


def _of_vllm(origin: str, key: str | None) -> dict[str, Any]:
    lines = re.findall(r"^vllm:cache_config_info\{(.*)\}", get(f"{origin}/metrics", key).text, re.MULTILINE)
    if len(lines) != 1:  # With data parallelism, each engine has a cache of its own.
        return {}
    labels = {name: int(value) for name, value in re.findall(r'(\w+)="(\d+)"', lines[0])}
    in_blocks = labels.get("num_gpu_blocks", 0) * labels.get("block_size", 0)
    return {"kv_cache_tokens": labels.get("kv_cache_size_tokens") or in_blocks}


def _of_sglang(origin: str, key: str | None) -> dict[str, Any]:
    # Earlier releases of SGLang have only the second route.
    info = get(f"{origin}/server_info", key).json or get(f"{origin}/get_server_info", key).json
    if not dig(info, "max_total_num_tokens"):
        return {}
    schedulers = info.get("internal_states") or [{}]
    if len(schedulers) != 1:  # With data parallelism, each scheduler has limits of its own.
        return {}
    # max_running_requests is only what was asked for, and is null by default.
    effective = dig(schedulers[0], "effective_max_running_requests_per_dp")
    return {
        "kv_cache_tokens": info["max_total_num_tokens"],
        "max_sequences": effective or info.get("max_running_requests"),
        "step_tokens": info.get("chunked_prefill_size"),
    }


def _of_llama_cpp(origin: str, key: str | None) -> dict[str, Any]:
    props = get(f"{origin}/props", key).json
    if not dig(props, "total_slots"):
        return {}
    return {"max_sequences": props["total_slots"], "context_tokens": dig(props, "default_generation_settings", "n_ctx")}
