# Stages of sustained load. Add load.rate or load.concurrency, or a load.workload with arrival times.
# For an endpoint add model.api.id and model.api.url; model=NAME serves that model in its place.
defaults:
  - override /grid: load

model:
  api:
    url: null

load:
  probe: false
