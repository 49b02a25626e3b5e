description: LaT-PFN at its published size, with the published search, for GPUs

task:
  _target_: trainables.tasks.pfn.Pfn
  history: 180
  horizon: 60
  infill: 15
  context: 12
  held_out: 4
  prior: calendar
  context_channel: false
  cap_future: false
  steps_per_epoch: 250
  val_examples: 1024
  width: 512
  heads: 4
  conv_layers: 9
  layers: 3
  detach_head: true
  ema_decay: 0.9952
  ema_warmup_epochs: 95.0

train:
  epochs: 198  # 22 whole cosine cycles
  batch_size: 32
  val_batch_size: 32
  lr: 9.0e-4
  beta2: 0.999
  clip: 1.0
  schedule: restarts
  restart_epochs: 9
  restart_decay: 0.96
  min_lr: 1.0e-5
  weight_decay: 1.77e-4
  weight_decay_end: 4.9e-2
  weight_decay_epochs: ${task.ema_warmup_epochs}  # one warm-up for both ramps
  loss_weights: {latent: 3.77e-3, identification: 1.0e-7}
  smoothing: 0.8

# Not the latent loss: an embedding that collapses to a constant would win on that.
objective: {metric: val/mse, mode: min}
trials: 50

search:
  task.ema_decay: {low: 0.99, high: 1.0}
  task.ema_warmup_epochs: {low: 10, high: 100}
  train.loss_weights.latent: {low: 1.0e-6, high: 1.0e-2, log: true}
  train.weight_decay: {low: 1.0e-6, high: 1.0e-3, log: true}
  train.weight_decay_end: {low: train.weight_decay, high: 0.1, log: true}
