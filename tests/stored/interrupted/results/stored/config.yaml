task:
  _target_: tiny.Tiny
train:
  epochs: 3
  lr: 0.03
trials: 4
finalists: 0
name: stored
results: '/tmp/stored-sweep/results'
tracking:
  uri: none
format: 1
code: '/tmp/stored-sweep'
objective:
- metric: val/loss
  mode: min
seed: 0
folds: {}
workers: 1
cpus: 1
search:
  train.lr:
    low: 0.001
    high: 0.1
    log: true
