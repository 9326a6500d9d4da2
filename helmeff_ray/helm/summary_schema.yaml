# For `helm-summarize --schema-path`. HELM's classic schema gives its Synthetic efficiency table only the
# `efficiency_detailed` metrics, which it shows only beside `efficiency`, so the runtimes would be left out.
metrics:
  - {name: inference_runtime, display_name: Observed runtime (s), description: As timed., lower_is_better: true}
  - {name: inference_idealized_runtime, display_name: Idealized runtime (s), description: Fitted on dedicated hardware., lower_is_better: true}
  - {name: inference_denoised_runtime, display_name: Denoised runtime (s), description: Fitted without a provider's queueing., lower_is_better: true}
  - {name: training_energy_cost, display_name: Training energy (MWh), description: An estimate., lower_is_better: true}
  - {name: training_co2_cost, display_name: Training emissions (t CO2), description: An estimate., lower_is_better: true}
  - {name: num_instances, display_name: Trials, description: Timed requests.}
  - {name: num_prompt_tokens, display_name: Prompt tokens, description: As counted.}
  - {name: num_output_tokens, display_name: Output tokens, description: Summed over completions.}
  - {name: num_completions, display_name: Completions, description: For each prompt.}
  - {name: batch_size, display_name: Batch size, description: Prompts served together.}
perturbations: []
metric_groups:
  - name: efficiency
    display_name: Efficiency
    metrics:
      - {name: inference_runtime, split: test}
      - {name: inference_idealized_runtime, split: test}
      - {name: inference_denoised_runtime, split: test}
      - {name: training_energy_cost, split: test}
      - {name: training_co2_cost, split: test}
  - name: general_information
    display_name: General information
    metrics:
      - {name: num_instances, split: test}
      - {name: num_prompt_tokens, split: test}
      - {name: num_output_tokens, split: test}
      - {name: num_completions, split: test}
      - {name: batch_size, split: test}
run_groups:
  - name: synthetic_efficiency
    display_name: Synthetic efficiency
    description: Runtime by prompt and output length, timed by helmeff_ray.
    category: Efficiency
    metric_groups: [efficiency, general_information]
    environment: {main_split: test}
    adapter_keys_shown: [model, model_deployment, max_tokens]
