# Speed of Llama-3.2-1B on one 80 GB GPU: random tokens, 131,072 a step.
model:
  source: llama-3.2-1b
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
