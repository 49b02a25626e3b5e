# Whole repeated blocks, such as a transformer's layers, so that the model gets shallower.
structure: layers
schedule: linear
rate: 0.25
sparsity: 0.5
