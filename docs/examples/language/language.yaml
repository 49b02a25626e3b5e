task: {_target_: language.Language, path: notes.txt}
train:
  epochs: 1
  batch_size: 4
  lr: 1e-3
  schedule: linear
  lora: [q_proj, v_proj]
search:
  train.lr: {low: 5e-4, high: 1e-2, log: true}
  train.lora_rank: [4, 8]
trials: 3
finalists: 0
pruning: {preset: oneshot, sparsity: 0.3, criterion: wanda, calibration_rows: 32}
