defaults: [variants, _self_]
description: The variants model on long stretches of sequence, with PreMode's optimiser and search, for a GPU
task: {window: 256, width: 512, depth: 4, heads: 16, dropout: 0.1}
train:
  epochs: 20
  batch_size: 8
  lr: 1e-4
  warmup_epochs: null
  warmup_steps: 200
  schedule: plateau
  plateau_factor: 0.8
  plateau_patience: 2
  min_lr: 1e-6
  val_steps: 250
  val_batch_size: 32
trials: 50
search:
  task.dropout: {low: 0.0, high: 0.9}
  train.lr: {low: 1e-5, high: 1e-2, log: true}
  train.min_lr: {low: 1e-8, high: 1e-5, log: true}
  train.batch_size: {low: 2, high: 16}
  train.weight_decay: null
