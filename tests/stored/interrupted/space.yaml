task: {_target_: tiny.Tiny}
train: {epochs: 3, lr: 0.03}
search: {train.lr: {low: 1e-3, high: 0.1, log: true}}
trials: 3
finalists: 0
name: stored
