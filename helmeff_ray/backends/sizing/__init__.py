"""A model's anatomy from its config. Importing transformers takes seconds, so answers are remembered.

Those of the shipped models are in conf/sizes.json, which `make sizes` writes.
"""

import functools
import importlib.metadata
import json
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

from helmeff_ray.resources import shipped
from helmeff_ray.targets.anatomy import Anatomy, Unsizable
from helmeff_ray.targets.assets.cache import fingerprint, remembered

ANATOMY = TypeAdapter(Anatomy)
SHIPPED_SIZES = shipped("conf") / "sizes.json"


@functools.cache
def _shipped_sizes() -> dict[str, Any]:
    return {entry["config"]: entry["anatomy"] for entry in json.loads(SHIPPED_SIZES.read_text()).values()}


def anatomy_of(fields: Mapping[str, Any]) -> Anatomy:
    """Sizes a model from the fields of its config.json. Raises Unsizable."""
    if not isinstance(fields.get("model_type"), str):
        raise Unsizable("its config names no model_type")
    found = _shipped_sizes().get(fingerprint(fields))
    if found is None:
        question = [fields, importlib.metadata.version("transformers"), list(Anatomy.__annotations__)]
        found = remembered("sizes", question, lambda: dissected(fields))
    return ANATOMY.validate_python(found)


def dissected(fields: Mapping[str, Any]) -> Any:
    """The model's anatomy, as JSON."""
    from helmeff_ray.backends.sizing.meta_device import dissect

    return ANATOMY.dump_python(dissect(fields), mode="json")
