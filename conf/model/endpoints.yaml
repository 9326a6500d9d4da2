# One small model of each large provider, with as little reasoning as it allows.
# Tiers and cached-input rates are from LiteLLM 1.115.1's price table, which cites the providers' pages.
# Prices change: check them before you rely on budget.usd.
gpt_6_luna:
  provider: openai
  id: gpt-6-luna
  optional: true
  price:
    input_usd_per_million: 0.10
    cached_input_usd_per_million: 0.01
    output_usd_per_million: 0.50
    date: 2026-11
    tiers:
      - {above_prompt_tokens: 272000, input_usd_per_million: 0.20, output_usd_per_million: 0.75}
  # OpenAI's reasoning models reject a lower cap.
  min_output_tokens: 16
  body: {reasoning_effort: none}

claude_haiku_5_5:
  provider: anthropic
  id: claude-haiku-5-5
  optional: true
  price:
    input_usd_per_million: 0.10
    cached_input_usd_per_million: 0.01
    output_usd_per_million: 0.50
    date: 2026-10
    tiers:
      - {above_prompt_tokens: 100000, input_usd_per_million: 0.50, output_usd_per_million: 2.50}
  body:
    thinking: {type: disabled}

gemini_3_5_flash_lite:
  provider: gemini
  id: gemini-3.5-flash-lite
  optional: true
  price:
    input_usd_per_million: 0.30
    cached_input_usd_per_million: 0.03
    output_usd_per_million: 2.50
    date: 2026-07
  body:
    generationConfig: {thinkingConfig: {thinkingLevel: MINIMAL}}

# Their predecessors. Each is skipped from the day that it is retired.
gpt_4_1_mini:
  provider: openai
  id: gpt-4.1-mini
  optional: true
  retired: 2027-01-14
  price:
    input_usd_per_million: 0.40
    cached_input_usd_per_million: 0.10
    output_usd_per_million: 1.60
    date: 2025-04

claude_haiku_4_5:
  provider: anthropic
  id: claude-haiku-4-5
  optional: true
  price:
    input_usd_per_million: 1.00
    cached_input_usd_per_million: 0.10
    output_usd_per_million: 5.00
    date: 2026-07

gemini_2_5_flash:
  provider: gemini
  id: gemini-2.5-flash
  optional: true
  # Google answers this name with gemini-3.5-flash-lite since then.
  retired: 2026-12-01
  price:
    input_usd_per_million: 0.30
    cached_input_usd_per_million: 0.03
    output_usd_per_million: 2.50
    date: 2026-07
  body:
    generationConfig: {thinkingConfig: {thinkingBudget: 0}}
