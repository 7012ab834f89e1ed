# Pretrain, or go on pretraining. Needs model.source and data.train.
data:
  seq_len: 2048
train:
  steps: 1000
  global_batch: 64
optim:
  lr: 3e-4
