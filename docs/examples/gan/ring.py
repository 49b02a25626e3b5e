"""A GAN that learns a ring of points. Its two networks take turns, and it can be paused after any epoch."""

import torch
from torch import nn
from torch.nn.functional import softplus

import trainables


def ring(count, generator=None):
    angles = 2 * torch.pi * torch.rand(count, generator=generator)
    return 2 * torch.stack([angles.cos(), angles.sin()], 1) + 0.05 * torch.randn(count, 2, generator=generator)


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, outputs))


@torch.no_grad()
def sliced_distance(generator):
    """The mean Wasserstein distance between real and generated points, along fixed random directions."""
    fixed = torch.Generator().manual_seed(0)
    directions = nn.functional.normalize(torch.randn(2, 32, generator=fixed), dim=0)
    real, fake = ring(512, fixed), generator(torch.randn(512, 4, generator=fixed))
    return ((real @ directions).sort(0).values - (fake @ directions).sort(0).values).abs().mean()


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(generator_lr, critic_lr, critic_steps, epochs, updates=50, seed=0):
    torch.manual_seed(seed)
    generator, critic = network(4, 2), network(2, 1)
    generator_optimizer = torch.optim.Adam(generator.parameters(), generator_lr, betas=(0.5, 0.99))
    critic_optimizer = torch.optim.Adam(critic.parameters(), critic_lr, betas=(0.5, 0.99))
    parts = generator, critic, generator_optimizer, critic_optimizer

    checkpoint, done = trainables.trial_folder() / "last.pt", 0
    if checkpoint.exists():
        done, random_state, states = torch.load(checkpoint)
        torch.set_rng_state(random_state)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)

    for epoch in range(done + 1, epochs + 1):
        for _ in range(updates):
            for _ in range(critic_steps):
                fake = generator(torch.randn(64, 4)).detach()
                step(critic_optimizer, (softplus(-critic(ring(64))) + softplus(critic(fake))).mean())
            step(generator_optimizer, softplus(-critic(generator(torch.randn(64, 4)))).mean())
        # The rename is one step, so a kill never leaves half a checkpoint.
        torch.save(
            (epoch, torch.get_rng_state(), [part.state_dict() for part in parts]), checkpoint.with_suffix(".new")
        )
        checkpoint.with_suffix(".new").replace(checkpoint)
        trainables.log(distance=sliced_distance(generator), epoch=epoch)
