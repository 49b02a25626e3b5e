"""Randomness as a function of where a run stands.

Each batch and each update is seeded afresh, so a checkpoint needs no generator state and nothing that ran before, in
this run or another, can change a draw.
"""

import pickle
import random
from enum import IntEnum

import numpy as np
import torch

_MASK = 2**64 - 1


class Purpose(IntEnum):
    """Separate streams. The numbers decide every result, so they never change."""

    PREPARE = 1
    MODEL = 2
    ORDER = 3
    FETCH = 4
    UPDATE = 5
    DRAW = 6
    EVALUATE = 7
    ADAPT = 8
    PRUNE = 9


def derive(*parts: int) -> int:
    """A 32-bit seed from several integers, mixed as in SplitMix64."""
    state = 0
    for part in parts:
        state = (state + part + 0x9E3779B97F4A7C15) * 0xBF58476D1CE4E5B9 & _MASK
        state = (state ^ state >> 31) * 0x94D049BB133111EB & _MASK
        state ^= state >> 29
    return state >> 32


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed the CPU's generators and the device's. With no device, that is the GPU which `.cuda()` would choose."""
    # torch.manual_seed also queues work for every kind of accelerator, which costs more than a small update.
    torch.default_generator.manual_seed(seed)
    if device is None:
        if torch.cuda.is_available():
            torch.cuda.manual_seed(seed)
    elif device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def generator(*parts: int) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*parts))


def generator_states(device: torch.device) -> bytes:
    """Changes with every draw from the generators that `seed_all` seeds."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return pickle.dumps(([state.numpy() for state in states], np.random.get_state(), random.getstate()))
