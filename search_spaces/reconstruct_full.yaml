defaults: [reconstruct, _self_]
description: Reconstruction with wide models and long training, for a GPU; the scalers are searched too
task:
  width: 256
  depth: 4
  dropout: 0.1
  x_scaler: standard
  y_scaler: standard
train:
  epochs: 1000
  batch_size: 16
  lr: 1e-3
  plateau_patience: 20
trials: 40
search:
  task.width: [128, 256, 512]
  task.depth: [2, 4, 6]
  task.dropout: {low: 0.0, high: 0.3}
  task.x_scaler: [standard, minmax, power]
  task.y_scaler: [standard, minmax, power]
  train.lr: {low: 1e-4, high: 3e-3, log: true}
