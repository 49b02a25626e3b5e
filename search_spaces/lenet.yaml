description: LeNet-300-100 or a small CNN on IDX files or an image folder (task.path), or on scikit-learn's digits
task: {_target_: trainables.tasks.lenet.LeNet}
train: {epochs: 12, batch_size: 128, lr: 1.2e-3, weight_decay: 1e-2, schedule: cosine, val_batch_size: 1024}
objective: {metric: val/accuracy, mode: max}
trials: 16
search:
  train.lr: {low: 3e-4, high: 2e-2, log: true}
  train.weight_decay: {low: 1e-4, high: 0.3, log: true}
  task.dropout: {low: 0.0, high: 0.4}
