format: 1
code: '/tmp/stored-sweep'
objective:
- metric: val/loss
  mode: min
seed: 0
folds: {}
workers: 1
cpus: 1
task:
  _target_: tiny.Tiny
train:
  epochs: 3
  lr: 0.03
trials: 1
finalists: 0
