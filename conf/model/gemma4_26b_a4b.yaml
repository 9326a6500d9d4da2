# The text model alone, without the vision encoder.
gemma4_26b_a4b:
  id: google/gemma-4-26B-A4B-it
  backend: vllm
  tp: auto
  architecture:
    model_type: gemma4_text
    # Five layers in six have the window, which is the family's default for layer_types.
    num_hidden_layers: 30
    sliding_window: 1024
    hidden_size: 2816
    num_attention_heads: 16
    num_key_value_heads: 8
    head_dim: 256
    num_global_key_value_heads: 2
    global_head_dim: 512
    attention_k_eq_v: true
    num_kv_shared_layers: 0
    intermediate_size: 2112
    enable_moe_block: true
    moe_intermediate_size: 704
    num_experts: 128
    top_k_experts: 8
    hidden_size_per_layer_input: 0
    final_logit_softcapping: 30.0
    vocab_size: 262144
    max_position_embeddings: 262144
    tie_word_embeddings: true
    rope_parameters:
      full_attention: {rope_type: proportional, rope_theta: 1000000.0, partial_rotary_factor: 0.25}
      sliding_attention: {rope_type: default, rope_theta: 10000.0}
    dtype: bfloat16
