# LeNet-300-100 on Fashion-MNIST at 2% of its weights. docs/figures.md says how it was chosen.
schedule: gradual
criterion: lamp
sparsity: 0.98
gradual_end: 0.75
gradual_cuts: 100
distill: 1
distill_temperature: 2
train: {epochs: 90, lr: 3e-3, weight_decay: 0.05}
