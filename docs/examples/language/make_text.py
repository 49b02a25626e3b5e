"""Writes notes.txt beside this file: the synthetic logbook of a harbour, in a style that a model can pick up."""

import random
from pathlib import Path

BOATS = ["ferry", "trawler", "tug", "barge", "yacht", "tanker"]
CARGO = ["timber", "salt", "grain", "coal", "fish", "wool"]
WIND = ["north", "east", "south", "west"]
SKY = ["clear", "fog", "rain", "overcast"]

chance = random.Random(0)
lines = [
    f"Wind {chance.choice(WIND)}, {chance.choice(SKY)}. The {chance.choice(BOATS)} "
    f"{chance.choice(['came in', 'went out'])} at berth {chance.randint(1, 9)} with {chance.choice(CARGO)}.\n"
    for _ in range(120)
]
Path(__file__).with_name("notes.txt").write_text("".join(lines), encoding="utf-8")
