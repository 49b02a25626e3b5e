task: {_target_: churn.Churn, path: churn.csv}   # churn.py and churn.csv lie beside this file
train: {epochs: 20, batch_size: 32, lr: 1e-3}    # these values are also trial 0, the baseline
search:
  task.width: [32, 64, 128]                      # a list is always choices
  train.lr: {low: 1e-4, high: 1e-1, log: true}
  train.optimizer: [adamw, sgd]
  train.momentum: {low: 0.5, high: 0.99, when: {train.optimizer: sgd}}
