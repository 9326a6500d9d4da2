# HELM's scenarios on the sweep's own targets: add model=NAME, or model.api.id=MODEL and model.api.url=URL.
defaults:
  - /score: mmlu

model:
  api:
    url: null
