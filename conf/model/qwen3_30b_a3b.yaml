qwen3_30b_a3b:
  id: Qwen/Qwen3-30B-A3B
  backend: vllm
  tp: auto
  architecture:
    model_type: qwen3_moe
    num_hidden_layers: 48
    hidden_size: 2048
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    intermediate_size: 6144
    moe_intermediate_size: 768
    num_experts: 128
    num_experts_per_tok: 8
    norm_topk_prob: true
    vocab_size: 151936
    max_position_embeddings: 40960
    tie_word_embeddings: false
    rope_theta: 1000000.0
    dtype: bfloat16
