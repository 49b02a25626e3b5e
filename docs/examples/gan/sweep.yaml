function: ring.train
args: {generator_lr: 2e-4, critic_lr: 2e-4, critic_steps: 1, epochs: 9}
objective: {metric: distance, mode: min}
resumable: true
search:
  args.generator_lr: {low: 1e-4, high: 1e-2, log: true}
  args.critic_lr: {low: 1e-4, high: 1e-2, log: true}
  args.critic_steps: [1, 2, 3]
