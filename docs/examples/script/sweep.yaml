script: train.py
args: {lr: 0.01, width: 32, nesterov: false, epochs: 9, seed: 0, out: "${trial_folder}"}
objective: {metric: val_acc, mode: max}
search:
  args.lr: {low: 1e-3, high: 0.5, log: true}
  args.width: [16, 32, 64, 128]
  args.nesterov: [false, true]
trials: 12
