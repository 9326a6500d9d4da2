# The short probe that `simulate` and `capacity` calibrate on.
# For an endpoint add model.api.id and model.api.url; model=NAME serves that model in its place.
model:
  api:
    url: null

load:
  probe: true
