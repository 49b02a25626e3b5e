description: Rebuild full fields from a few sampled points, over windows of frames
task:
  _target_: trainables.tasks.reconstruct.Reconstruct
  architecture: mlp_transformer
  width: 48
  depth: 2
train:
  epochs: 60
  batch_size: 32
  optimizer: adam
  lr: 3e-3
  clip: 1.0
  schedule: plateau
  plateau_factor: 0.5
  plateau_patience: 3
# The loss is in scaled units, so it does not compare between scalers. This is in the data's own.
objective: {metric: val/mse, mode: min}
trials: 12
search:
  # cnn_transformer needs fields on both sides, which not every file has.
  task.architecture: [mlp_transformer, lstm]
  task.width: [32, 48, 64]
  task.depth: [1, 2]
  train.lr: {low: 5e-4, high: 1e-2, log: true}
