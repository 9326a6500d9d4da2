"""Whether a cell fits vLLM's KV cache at once. It would run a larger one in turns, under the name of one batch."""

import math
from dataclasses import dataclass
from typing import Any, Self

from helmeff_ray.backends.protocol import DoesNotFit

# vLLM keeps one block of the pool as a placeholder.
_RESERVED_BLOCKS = 1


@dataclass(frozen=True)
class Group:
    """Layers of one kind. A hybrid model has several groups, which all draw on one pool of blocks."""

    block_tokens: int
    # What one sequence holds at most: less than its length takes, under a sliding window or in a state-space layer.
    most_blocks: int
    # How many tokens a sequence still holds once it decodes, or None if it holds them all.
    window_tokens: int | None = None

    def blocks(self, sequences: int, tokens: int, tokens_in_flight: int) -> int:
        whole = sequences * min(math.ceil(tokens / self.block_tokens), self.most_blocks)
        if self.window_tokens is None:
            return whole
        # A window may straddle one more block. Beyond the windows, only the chunks being prefilled are held.
        window = math.ceil(self.window_tokens / self.block_tokens) + 1
        return min(whole, sequences * window + math.ceil(tokens_in_flight / self.block_tokens))


@dataclass(frozen=True)
class KvCache:
    blocks: int
    groups: list[Group]
    tokens_in_flight: int
    # The size of the cache on each GPU.
    size_bytes: int
    longest_sequence: int
    most_sequences: int

    @classmethod
    def of(cls, engine: Any) -> Self:
        config = engine.vllm_config
        layout = engine.engine_core.engine_core.scheduler.kv_cache_config
        groups = [
            Group(group.block_size, group.max_allocated_blocks_per_request(config), group.sliding_window_reach or None)
            for group in layout.kv_cache_groups
            if not group.host_resident
        ]
        block_bytes = max((group.page_size_bytes for group in layout.kv_cache_groups), default=0)
        return cls(
            blocks=layout.num_blocks - _RESERVED_BLOCKS,
            groups=groups,
            tokens_in_flight=config.max_in_flight_tokens,
            size_bytes=layout.num_blocks * block_bytes,
            longest_sequence=config.model_config.max_model_len,
            most_sequences=config.scheduler_config.max_num_seqs,
        )

    def require_room(self, sequences: int, tokens: int) -> None:
        if tokens > self.longest_sequence:
            raise DoesNotFit(f"a sequence has {tokens} tokens, and vLLM has room for {self.longest_sequence}")
        if sequences > self.most_sequences:
            raise DoesNotFit(f"this cell has {sequences} sequences, and max_num_seqs is {self.most_sequences}")
        needed = sum(group.blocks(sequences, tokens, self.tokens_in_flight) for group in self.groups)
        if needed > self.blocks:
            raise DoesNotFit(f"this cell needs {needed} blocks of KV cache, and vLLM has {self.blocks}")
