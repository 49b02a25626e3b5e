# As the first release had it, for the sweeps that began with it. This file never changes.
defaults: [pfn, _self_]
description: LaT-PFN at its published size, with the published search, for GPUs

task:
  history: 180
  horizon: 60
  infill: 15
  context: 12
  held_out: 4
  cap_future: false
  steps_per_epoch: 250
  val_examples: 1024
  width: 512
  heads: 4
  conv_layers: 9
  layers: 3
  detach_head: true
  ema_warmup_epochs: 95.0

train:
  epochs: 198  # 22 whole cosine cycles
  batch_size: 32
  lr: 9.0e-4
  beta2: 0.999
  warmup_steps: null

trials: 50

search:
  task.ema_warmup_epochs: {low: 10, high: 100}
  train.lr: null
