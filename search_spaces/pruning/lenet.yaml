# LeNet-300-100 on Fashion-MNIST at 2% of its weights: the winner of benchmarks/lenet_pruning_search.yaml.
schedule: gradual
sparsity: 0.98
gradual_end: 0.6
gradual_cuts: 100
train: {epochs: 40, lr: 3e-3, weight_decay: 0.05}
