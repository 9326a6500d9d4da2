"""A plain decode loop over the model's own KV cache."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from helmeff_ray.backends.model_files import checked_config, revision_of, source_folder
from helmeff_ray.backends.protocol import Engine, Seat
from helmeff_ray.backends.torch_backend import TorchBackend
from helmeff_ray.backends.torch_loop import Step, choose_tokens
from helmeff_ray.backends.transformers.recordable import recordable
from helmeff_ray.errors import InputError
from helmeff_ray.targets.target import Target

# transformers is renaming the argument, model by model.
_CACHE_NAMES = ("cache", "past_key_values")


class TransformersBackend(TorchBackend):
    def __init__(self, target: Target, seat: Seat) -> None:
        super().__init__(target, seat)
        self.model = self._load(target).eval()
        accepted = inspect.signature(self.model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in accepted), "")
        if not self._cache_name:
            raise InputError(f"{type(self.model).__name__} has no KV cache, so its decode time would mislead")
        # Prefill needs the logits of the last position only, as in the library's own generate.
        self._last_logits = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}

    def _load(self, target: Target) -> Any:
        folder = source_folder(target)
        if folder is None:
            config = transformers.AutoConfig.for_model(**checked_config(target))
        else:
            config = transformers.AutoConfig.from_pretrained(folder)
        auto: Any = transformers.AutoModelForCausalLM
        if config.is_encoder_decoder:
            auto = transformers.AutoModelForSeq2SeqLM
        options = {"dtype": getattr(torch, target.dtype), **target.options_for_engine}
        if target.weights == "pretrained":
            return auto.from_pretrained(folder, **options).to(self._device)
        with torch.device(self._device):
            model = auto.from_config(config, **options)
        if target.expert_routing:
            _keep_tokens_distinct(model)
        return model

    def describe(self) -> Engine:
        return Engine(
            dtype=self._target.dtype,
            versions={"torch": str(torch.__version__), "transformers": transformers.__version__},
            settings={
                "class": type(self.model).__name__,
                "parameters": self.model.num_parameters(),
                "attention": self.model.config._attn_implementation,
                "revision": revision_of(self._target),
                "cuda_graphs": self.replays,
            }
            | ({"expert_routing": routing} if (routing := self._target.expert_routing) else {}),
        )

    def steps(self, prompt: torch.Tensor, count: int, sample: bool) -> Iterator[Step]:
        model = self.model
        fixed: dict[str, Any] = {"use_cache": True, **self._last_logits}
        fed_as, fed, cache = "input_ids", prompt, None
        if model.config.is_encoder_decoder:
            fixed["encoder_outputs"] = model.get_encoder()(input_ids=prompt)
            first = model.generation_config.decoder_start_token_id or 0
            fed_as, fed = "decoder_input_ids", torch.full_like(prompt[:, :1], first)
        for _ in range(count):
            output = model(**{fed_as: fed, self._cache_name: cache}, **fixed)
            cache = next(output[name] for name in _CACHE_NAMES if name in output)
            logits = output.logits[:, -1]
            fed = choose_tokens(logits, sample)
            yield Step(fed, logits)

    def _recordable_steps(self, prompt: torch.Tensor, count: int, sample: bool) -> Iterator[Step]:
        steps = self.steps(prompt, count, sample)
        for _ in range(count):
            with recordable():
                step = next(steps)
            yield step

    def close(self) -> None:
        super().close()
        del self.model


@torch.no_grad()
def _keep_tokens_distinct(model: Any) -> None:
    """Random layers drown the embeddings, so all of a prompt's tokens would go to the same few experts.

    With small layers, each token's embedding picks its experts, and the choice is uniform.
    """
    embeddings = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    for name, parameter in model.named_parameters():
        if (parameter.ndim > 1 or name.endswith("bias")) and parameter not in embeddings:
            parameter.mul_(2**-6)
