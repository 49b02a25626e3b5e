defaults: [vit, _self_]
description: The split vision transformer with the published trunk, for GPUs

task:
  width: 128
  heads: 16
  blocks: 6
  mlp_ratio: 4

train:
  epochs: 100
  batch_size: 128
  val_batch_size: 512

trials: 30

search:
  task.blocks: null
