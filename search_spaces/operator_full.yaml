defaults: [operator, _self_]
description: The operator at the smallest published size of Micrometer, for a GPU
task:
  fourier_width: 32
  modes: 32
  patch: 8
  width: 256
  depth: 4
  heads: 8
  queries: 1024
  chunk: 4096
train:
  epochs: null
  steps: 200000
  val_steps: 2000
  lr: 1e-3
  warmup_steps: 5000
  schedule: exponential
  decay_rate: 0.9
  decay_steps: 5000
search:
  task.fourier_width: null
  task.modes: null
  task.width: null
  task.queries: null
  train.lr: {low: 1e-4, high: 3e-3, log: true}
  train.weight_decay: {low: 1e-5, high: 1e-1, log: true}
