# Whole channels and heads, so that the model really shrinks.
structure: channels
schedule: linear
rate: 0.25
sparsity: 0.75
