defaults: [{optimizer: sgd}, _self_]
seed: 7
trainer: {max_epochs: 3, accelerator: cpu}
