deepseek_v3:
  id: deepseek-ai/DeepSeek-V3
  backend: vllm
  tp: auto
  architecture:
    model_type: deepseek_v3
    num_hidden_layers: 61
    hidden_size: 7168
    num_attention_heads: 128
    num_key_value_heads: 128
    q_lora_rank: 1536
    kv_lora_rank: 512
    qk_nope_head_dim: 128
    qk_rope_head_dim: 64
    v_head_dim: 128
    intermediate_size: 18432
    first_k_dense_replace: 3
    moe_intermediate_size: 2048
    n_routed_experts: 256
    n_shared_experts: 1
    num_experts_per_tok: 8
    n_group: 8
    topk_group: 4
    norm_topk_prob: true
    routed_scaling_factor: 2.5
    # transformers has no such fields, but without them vLLM builds another router.
    scoring_func: sigmoid
    topk_method: noaux_tc
    # The layer that drafts tokens. It is built only for speculative decoding.
    num_nextn_predict_layers: 1
    vocab_size: 129280
    max_position_embeddings: 163840
    tie_word_embeddings: false
    rope_theta: 10000.0
    rope_scaling: {type: yarn, factor: 40.0, beta_fast: 32.0, beta_slow: 1.0, mscale: 1.0, mscale_all_dim: 1.0, original_max_position_embeddings: 4096}
    dtype: bfloat16
    quantization_config: {quant_method: fp8, fmt: e4m3, activation_scheme: dynamic, weight_block_size: [128, 128]}
