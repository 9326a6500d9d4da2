"""The options that each engine takes, read from the engine itself. Each function imports its engine.

A server's own Python runs this file too, so it imports nothing from this package.
"""

from __future__ import annotations

import dataclasses
import inspect
import re
import typing
from collections.abc import Iterator, Sequence
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from helmeff_ray.targets.specs import Option

_ANYTHING: Option = {"takes_list": True, "choices": [], "takes_others": True}


def of_vllm(model_type: str) -> dict[str, Option]:
    import vllm
    from vllm.engine.arg_utils import EngineArgs

    return dict.fromkeys(inspect.signature(vllm.LLM).parameters, _ANYTHING) | _fields_of(EngineArgs)


def of_vllm_server(model_type: str) -> dict[str, Option]:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import FrontendArgs

    return _fields_of(FrontendArgs) | _fields_of(AsyncEngineArgs)


def of_megatron(model_type: str) -> dict[str, Option]:
    from megatron.core.transformer import TransformerConfig

    return _fields_of(TransformerConfig) | {"transformer_engine": _option(bool)}


def of_transformers(model_type: str) -> dict[str, Option]:
    """The loaders of transformers take their options out of **kwargs, and set the rest on the model's config."""
    import transformers

    loaders = (transformers.PreTrainedModel.from_pretrained, transformers.PreTrainedModel._from_config)
    names = {name for loader in loaders for name in inspect.signature(loader).parameters}
    names |= {name for loader in loaders for name in re.findall(r'kwargs\.\w+\("(\w+)"', inspect.getsource(loader))}
    options = dict.fromkeys(names, _ANYTHING) | {"attn_implementation": _option(str)}
    if model_type in transformers.CONFIG_MAPPING:
        config = transformers.CONFIG_MAPPING[model_type]
        options = dict.fromkeys(config.attribute_map, _ANYTHING) | _fields_of(config) | options
    return options


def _fields_of(kind: Any) -> dict[str, Option]:
    return {field.name: _option(field.type) for field in dataclasses.fields(kind)}


def _alternatives(annotation: Any) -> Iterator[Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, UnionType):
        for argument in arguments:
            yield from _alternatives(argument)
    elif origin is typing.Annotated:
        yield from _alternatives(arguments[0])
    elif annotation is not NoneType:
        yield annotation


def _option(annotation: Any) -> Option:
    """Whatever is not plainly a single value may be a list: only what is sure to fail is refused."""
    kinds: Sequence[Any] = list(_alternatives(annotation))
    literals = [kind for kind in kinds if typing.get_origin(kind) is typing.Literal]
    choices = [str(choice) for kind in literals for choice in typing.get_args(kind)]
    is_single = all(kind in literals or kind in (bool, int, float, str) for kind in kinds)
    is_word = all(kind in literals or kind is str for kind in kinds)
    return {"takes_list": not is_single, "choices": choices if is_word else [], "takes_others": str in kinds}
