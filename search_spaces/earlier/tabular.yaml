# As the first release had it, for the sweeps that began with it. This file never changes.
description: Classification or regression on a table (task.path, task.target), or on scikit-learn's breast-cancer data
task: {_target_: trainables.tasks.tabular.Tabular}
train: {epochs: 30, batch_size: 64, lr: 1e-3, weight_decay: 1e-2, schedule: cosine, val_batch_size: 4096}
trials: 24
search:
  task.width: [32, 64, 128, 256]
  task.depth: {low: 1, high: 3}
  task.dropout: {low: 0.0, high: 0.5}
  task.scaling: [standard, robust]
  train.lr: {low: 3e-4, high: 3e-2, log: true}
  train.weight_decay: {low: 1e-4, high: 1.0, log: true}
