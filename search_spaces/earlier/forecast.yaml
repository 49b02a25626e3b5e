# As the first release had it, for the sweeps that began with it. This file never changes.
description: A patched transformer, split over 8 simulated devices, that forecasts the series of a CSV file (CATS)

task:
  _target_: trainables.tasks.forecast.Forecast
  blocks: 2
  dropout: 0.0

train:
  epochs: 8
  batch_size: 32
  val_batch_size: 128
  lr: 1.0e-3
  weight_decay: 1.0e-3
  clip: 1.0
  warmup_epochs: 1
  schedule: cosine
  score_before: true

# Earlier tokens forecast points that their window was standardised with. Only the last one's error is a true forecast's.
objective: {metric: val/mse_last, mode: min}
trials: 16

search:
  task.blocks: {low: 1, high: 3}
  task.dropout: {low: 0.0, high: 0.3}
  train.lr: {low: 2.0e-4, high: 5.0e-3, log: true}
  train.weight_decay: {low: 1.0e-4, high: 0.3, log: true}
