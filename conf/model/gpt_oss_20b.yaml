gpt_oss_20b:
  id: openai/gpt-oss-20b
  backend: vllm
  tp: auto
  architecture:
    model_type: gpt_oss
    # Every other layer has the window, which is the family's default for layer_types.
    num_hidden_layers: 24
    sliding_window: 128
    hidden_size: 2880
    num_attention_heads: 64
    num_key_value_heads: 8
    head_dim: 64
    attention_bias: true
    intermediate_size: 2880
    num_local_experts: 32
    num_experts_per_tok: 4
    vocab_size: 201088
    max_position_embeddings: 131072
    tie_word_embeddings: false
    rope_theta: 150000.0
    rope_scaling: {rope_type: yarn, factor: 32.0, beta_fast: 32.0, beta_slow: 1.0, truncate: false, original_max_position_embeddings: 4096}
    # Its config.json names no dtype; the weights that are not quantized are bfloat16.
    dtype: bfloat16
    quantization_config:
      quant_method: mxfp4
      modules_to_not_convert: ["model.layers.*.self_attn", "model.layers.*.mlp.router", model.embed_tokens, lm_head]
