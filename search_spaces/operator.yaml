description: Map one 2D field to another, readable at any point, with a Fourier encoder and a query decoder
task:
  _target_: trainables.tasks.operator.Operator
  fourier_width: 16
  modes: 4
  width: 32
  queries: 64
train:
  epochs: 20
  batch_size: 16
  optimizer: adamw
  lr: 5e-3
  weight_decay: 1e-2
  clip: 1.0
  warmup_steps: 50
  schedule: cosine
  rollback: 3
objective: {metric: val/rel_l2, mode: min}
trials: 12
search:
  task.fourier_width: [12, 16, 24]
  task.modes: [3, 4, 6]
  task.width: [24, 32, 48]
  task.queries: [32, 64]
  train.lr: {low: 1e-3, high: 2e-2, log: true}
  train.weight_decay: {low: 1e-3, high: 3e-1, log: true}
