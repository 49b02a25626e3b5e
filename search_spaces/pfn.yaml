description: In-context forecasting a day ahead, trained on a synthetic prior (LaT-PFN), sized for two CPU cores

task:
  _target_: trainables.tasks.pfn.Pfn
  history: 72
  horizon: 24
  prior: steps
  context_channel: true
  summarised: 1
  width: 16
  heads: 1
  conv_layers: 6
  steps_per_epoch: 40
  val_examples: 96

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

# Not the latent loss: an embedding that collapses to a constant would win on that.
objective: {metric: val/mse, mode: min}
trials: 10

# The published search, over the target encoder and the weight decay, matters in far longer runs. pfn_full has it.
search:
  train.lr: {low: 1.0e-3, high: 3.0e-2, log: true}
  train.beta1: {low: 0.7, high: 0.95}
  train.loss_weights.latent: {low: 1.0e-4, high: 1.0, log: true}
  task.conv_layers: [5, 6, 7]
