"""A reinforcement-learning loop: tyro's dataclass, and TensorBoard at the step on which an episode ends."""

import random
from dataclasses import dataclass

import tyro
from tensorboardX import SummaryWriter


@dataclass
class Args:
    seed: int = 1
    learning_rate: float = 2.5e-4
    anneal_lr: bool = True
    total_timesteps: int = 200


args = tyro.cli(Args)
random.seed(args.seed)
writer = SummaryWriter(f"runs/cartpole_{args.seed}")
for global_step in range(1, args.total_timesteps + 1):
    writer.add_scalar("losses/value_loss", 1 / global_step, global_step)
    if random.random() < 0.03:
        episodic_return = global_step * args.learning_rate + 10 * args.anneal_lr
        print(f"global_step={global_step}, episodic_return=[{episodic_return:.1f}]")
        writer.add_scalar("charts/episodic_return", episodic_return, global_step)
        writer.add_scalar("charts/episodic_length", 2 * global_step, global_step)
        with open("truth.txt", "a") as truth:
            print(episodic_return, file=truth)
writer.close()
