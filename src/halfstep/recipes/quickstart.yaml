# A tiny model on Python's own standard library: about a minute on 2 cores, with no download.
model:
  source: tiny
data:
  train: builtin:python-stdlib
  seq_len: 128
train:
  steps: 320
  global_batch: 16
  eval_every: 160
optim:
  lr: 3e-3
checkpoint:
  every: 160
