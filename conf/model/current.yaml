# Mixtures of experts and quantized models, on vLLM. An A100 has no FP8 arithmetic, so they are not in open_models.
defaults:
  - gpt_oss_20b
  - gpt_oss_120b
  - deepseek_v3
  - gemma4_26b_a4b
  - llama4_scout
  - llama4_maverick
  - qwen3_30b_a3b
  - qwen3_32b_fp8
