qwen3_32b_fp8:
  id: Qwen/Qwen3-32B-FP8
  backend: vllm
  tp: auto
  architecture:
    model_type: qwen3
    num_hidden_layers: 64
    hidden_size: 5120
    num_attention_heads: 64
    num_key_value_heads: 8
    intermediate_size: 25600
    vocab_size: 151936
    max_position_embeddings: 40960
    tie_word_embeddings: false
    rope_theta: 1000000.0
    head_dim: 128
    dtype: bfloat16
    quantization_config: {quant_method: fp8, fmt: e4m3, activation_scheme: dynamic, weight_block_size: [128, 128]}
