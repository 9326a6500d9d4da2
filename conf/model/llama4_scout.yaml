# The text model alone, without the vision encoder.
llama4_scout:
  id: meta-llama/Llama-4-Scout-17B-16E-Instruct
  backend: vllm
  tp: auto
  architecture:
    model_type: llama4_text
    num_hidden_layers: 48
    hidden_size: 5120
    num_attention_heads: 40
    num_key_value_heads: 8
    head_dim: 128
    attention_chunk_size: 8192
    use_qk_norm: true
    intermediate_size: 8192
    intermediate_size_mlp: 16384
    interleave_moe_layer_step: 1
    num_local_experts: 16
    num_experts_per_tok: 1
    vocab_size: 202048
    max_position_embeddings: 10485760
    tie_word_embeddings: false
    rope_theta: 500000.0
    rope_scaling: {rope_type: llama3, factor: 16.0, low_freq_factor: 1.0, high_freq_factor: 1.0, original_max_position_embeddings: 8192}
    dtype: bfloat16
