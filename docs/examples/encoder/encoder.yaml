task: {_target_: encoder.Encoder, path: texts.csv}
train:
  epochs: 3
  batch_size: 16
  lr: 1e-3
  lora: [query, value]      # adapters on these layers; the rest is frozen ...
  unfreeze: [head]          # ... but for the new head
search:
  train.lr: {low: 3e-4, high: 2e-2, log: true}
  train.lora_rank: [2, 4, 8]
trials: 6
finalists: 1
