# Speed of four layers of Qwen3-30B-A3B on one 80 GB GPU: random tokens, real routing, 131,072 a step.
model:
  source: qwen3-30b-a3b
  layers: 4
data:
  mock: true
  seq_len: 4096
train:
  steps: 8
  global_batch: 32
  micro_batch: 4
  eval_every: 0
checkpoint:
  every: 0
