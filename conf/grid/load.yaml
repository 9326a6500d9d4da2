# The lengths of a stage's requests, where no load.workload gives them. Several are mixed evenly.
prompt_tokens: 512
output_tokens: 128
