# As the first release had it, for the sweeps that began with it. This file never changes.
defaults: [forecast, _self_]
description: The split forecaster at its published size, for GPUs

task:
  width: 128
  heads: 16
  blocks: 6
  mlp_ratio: 4
  steps_per_epoch: 300
  val_windows: null

train:
  epochs: 30
  val_batch_size: 512

trials: 30

search:
  task.blocks: null
