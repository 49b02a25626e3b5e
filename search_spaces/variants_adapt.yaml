defaults: [variants, _self_]
description: Adapt a pretrained variants model (train.init_from) to a protein with few labels, over four folds
train:
  init_from: ???
  init_skip: [head, sites]
  epochs: 20
  batch_size: 16
folds: {count: 4}
trials: 8
