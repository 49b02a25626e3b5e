description: The search that found pruning=lenet, on validation data. Give it task.path=FASHION_MNIST_FOLDER.
task: {_target_: trainables.tasks.lenet.LeNet}
train: {epochs: 10, batch_size: 128, lr: 1.2e-3, weight_decay: 1e-2, schedule: cosine, val_batch_size: 1024}
objective: {metric: val/accuracy, mode: max}
pruning:
  preset: gradual
  sparsity: 0.98
  gradual_end: 0.6
  gradual_cuts: 100
  train: {epochs: 40, lr: 3e-3, weight_decay: 0.05}
trials: 4
search:
  pruning.criterion: [global, lamp]
  pruning.gradual_end: {low: 0.4, high: 0.85}
  pruning.train.lr: {low: 1.5e-3, high: 1e-2, log: true}
  pruning.train.weight_decay: {low: 1e-2, high: 0.3, log: true}
