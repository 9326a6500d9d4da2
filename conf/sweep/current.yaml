# Today's open models on H200s, with random weights: it downloads nothing.
# The largest need all eight GPUs of a node.
defaults:
  - override /model: current
  - override /grid: full

sampling:
  repeats: 10

cluster:
  device: gpu
  accelerator: H200
