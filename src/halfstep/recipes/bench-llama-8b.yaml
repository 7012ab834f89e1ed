# Speed of 8 layers of Llama-3.1-8B on one 80 GB GPU: random tokens, 131,072 a step.
extends: bench-llama-1b
model:
  source: llama-3.1-8b
  layers: 8
data:
  seq_len: 8192
train:
  global_batch: 16
  micro_batch: 2
