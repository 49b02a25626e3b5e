# One cut and no training, by each weight's magnitude times its input's norm: for large pretrained models.
schedule: oneshot
sparsity: 0.5
criterion: wanda
after: none
