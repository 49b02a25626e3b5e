# As the first release had it, for the sweeps that began with it. This file never changes.
description: In-context forecasting trained on a synthetic prior (LaT-PFN), sized for two CPU cores

task:
  _target_: trainables.tasks.pfn.Pfn
  ema_decay: 0.9952
  ema_warmup_epochs: 9.0

train:
  epochs: 9
  batch_size: 8
  val_batch_size: 32
  lr: 3.0e-3
  beta2: 0.99
  clip: 1.0
  schedule: restarts
  restart_epochs: 9
  restart_decay: 0.96
  min_lr: 1.0e-5
  warmup_steps: 20
  weight_decay: 1.77e-4
  weight_decay_end: 4.9e-2
  weight_decay_epochs: ${task.ema_warmup_epochs}  # one warm-up for both ramps
  loss_weights: {latent: 3.77e-3, identification: 1.0e-7}
  smoothing: 0.8

# Not the latent loss: an embedding that collapses to a constant would win on that.
objective: {metric: val/mse, mode: min}
trials: 12

search:
  task.ema_decay: {low: 0.99, high: 1.0}
  task.ema_warmup_epochs: {low: 1, high: 9}
  train.loss_weights.latent: {low: 1.0e-6, high: 1.0e-2, log: true}
  train.weight_decay: {low: 1.0e-6, high: 1.0e-3, log: true}
  train.weight_decay_end: {low: train.weight_decay, high: 0.1, log: true}
  train.lr: {low: 1.0e-3, high: 1.0e-2, log: true}  # the published rate belongs to the published size
