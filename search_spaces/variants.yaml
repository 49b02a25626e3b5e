description: Effects of protein variants, from scans (task.path, task.wild_types) or synthetic ones; also pretrains
task: {_target_: trainables.tasks.variants.Variants}
train:
  epochs: 12
  batch_size: 64
  lr: 3e-3
  weight_decay: 1e-2
  warmup_epochs: 0.5
  schedule: cosine
  val_batch_size: 512
trials: 12
# The model's size is not searched, so that the winner fits variants_adapt as it stands.
search:
  task.dropout: {low: 0.0, high: 0.3}
  train.lr: {low: 1e-3, high: 2e-2, log: true}
  train.weight_decay: {low: 1e-3, high: 0.5, log: true}
