"""PyTorch versions of the functions in vllm._cpu_ops, under the same names and with the same arguments."""

import torch

KERNELS = []


def kernel(function):
    KERNELS.append(function)
    return function


def scheduled(slots, query_starts):
    """For each request in the step: its row in the batch, its slot in the tables, and its span of tokens."""
    starts = query_starts.tolist()
    return [(row, slot, slice(starts[row], starts[row + 1])) for row, slot in enumerate(slots.tolist())]


@kernel
def gather_block_table_cpu(table, gathered, slots, block_counts, _padded):
    for row, slot in enumerate(slots.tolist()):
        used = int(block_counts[slot])
        gathered[row, :used] = table[slot, :used]


@kernel
def compute_slot_mapping_cpu(table, mapping, slots, query_starts, positions, block_size, enabled, padding):
    mapping.fill_(padding)
    for _, slot, span in scheduled(slots, query_starts) if enabled else ():
        blocks = table[slot, positions[span] // block_size].long()
        mapping[span] = blocks * block_size + positions[span] % block_size


@kernel
def prepare_prefill_inputs_cpu(input_ids, _next, slots, query_starts, all_ids, prefill_lengths, computed):
    for _, slot, span in scheduled(slots, query_starts):
        done = int(computed[slot])
        if done < prefill_lengths[slot]:
            input_ids[span] = all_ids[slot, done : done + span.stop - span.start]


@kernel
def prepare_pos_seq_lens_cpu(slots, query_starts, computed, positions, lengths):
    lengths.zero_()
    for row, slot, span in scheduled(slots, query_starts):
        done = int(computed[slot])
        lengths[row] = end = done + span.stop - span.start
        positions[span] = torch.arange(done, end)


@kernel
def combine_sampled_and_draft_tokens_cpu(input_ids, slots, last_sampled, query_starts, lengths, prefill_lengths, *_):
    for row, slot, span in scheduled(slots, query_starts):
        if lengths[row] > prefill_lengths[slot]:
            input_ids[span.stop - 1] = int(last_sampled[slot])
    return query_starts[1 : len(slots) + 1].long() - 1


@kernel
def post_update_cpu(slots, computed, last_sampled, counts, sampled, accepted, rejected, query_starts, all_ids, totals):
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[row, : int(accepted[row])].tolist():
            last_sampled[slot] = all_ids[slot, int(totals[slot])] = token
            totals[slot] += 1
            if counts is not None:
                counts[slot, token] += 1
        fed = 0 if query_starts is None else int(query_starts[row + 1] - query_starts[row])
        computed[slot] += fed - int(rejected[row])


@kernel
def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
    chosen = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if (temperature := float(temperatures[slot])) > 0:
            generator = torch.Generator().manual_seed(hash((int(seeds[slot]), int(positions[row]))) % 2**63)
            chances = (logits[row].float() / (temperature if apply_temperature else 1)).softmax(-1)
            chosen[row] = torch.multinomial(chances, 1, generator=generator)
    return chosen


@kernel
def apply_logit_bias_cpu(logits, slots, positions, allowed_counts, allowed_ids, bias_counts, *rest):
    bias_ids, biases, least_lengths, stop_counts, _, stop_ids, _ = rest
    for row, slot in enumerate(slots.tolist()):
        if allowed_counts[slot]:
            kept = allowed_ids[slot, : allowed_counts[slot]].long()
            logits[row] = torch.full_like(logits[row], -torch.inf).index_copy(0, kept, logits[row, kept])
        logits[row, bias_ids[slot, : bias_counts[slot]].long()] += biases[slot, : bias_counts[slot]]
        if positions[row] + 1 < least_lengths[slot]:
            logits[row, stop_ids[slot, : stop_counts[slot]].long()] = -torch.inf


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, mapping, *_, **__):
    real = (mapping >= 0).nonzero().flatten()
    block_size = key_cache.shape[2]
    blocks, offsets = mapping[real] // block_size, mapping[real] % block_size
    key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = keys[real], values[real]


@kernel
def cpu_attention_with_kv_cache(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **options):
    assert options["causal"] and options["sliding_window"] == -1
    for row, length, span in scheduled(seq_lens, query_start_loc):
        if not (new := span.stop - span.start):
            continue
        blocks = options["block_table"][row, : -(-length // key_cache.shape[2])].long()
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        visible = torch.ones(new, length, dtype=torch.bool).tril(length - new)
        output[span] = torch.nn.functional.scaled_dot_product_attention(
            query[span].transpose(0, 1), keys, values, visible, scale=options["scale"], enable_gqa=True
        ).transpose(0, 1)


def install():
    from vllm import _cpu_ops
    from vllm.utils import cpu_resource_utils

    # A CPU worker takes the ids of its logical GPUs for NUMA nodes, and would start only where Ray gave it GPU 0.
    cpu_resource_utils.get_visible_memory_node = lambda *_: cpu_resource_utils.get_memory_affinity()
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    # These are looked up when a layer is built, and then the native path runs.
    torch.ops._C.gelu_new = torch.ops._C.gelu_fast = None
    for function in KERNELS:
        assert hasattr(_cpu_ops, function.__name__), f"vLLM no longer has {function.__name__}"
        setattr(_cpu_ops, function.__name__, function)
