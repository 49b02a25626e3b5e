function: digits.fit
args: {lr: 0.003, width: 32, epochs: 9}
objective: {metric: val_loss, mode: min}
resumable: true
search:
  args.lr: {low: 1e-3, high: 0.1, log: true}
  args.width: [16, 32, 64, 128]
trials: 12
