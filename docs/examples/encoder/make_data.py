"""Writes texts.csv beside this file: synthetic sentences, labelled by the kind of thing that they mention."""

import csv
import random
from pathlib import Path

KINDS = [
    "horse rabbit eagle shark goat tiger frog whale owl camel wolf spider donkey monkey snake sheep",
    "bread cheese soup pizza rice cake salad pasta butter sausage pie yogurt cookie sandwich stew honey",
    "truck bus train bicycle ferry tram taxi van tractor canoe jet scooter yacht wagon helicopter jeep",
    "violin piano flute drum guitar trumpet harp cello banjo clarinet organ saxophone tuba oboe horn accordion",
]
FRAMES = ["I saw the {} today", "where is my {}?", "that {} was expensive", "she drew a {}", "we like this {}"]

chance = random.Random(0)
with open(Path(__file__).with_name("texts.csv"), "w", newline="") as file:
    writer = csv.writer(file)
    writer.writerow(["text", "subject", "label"])
    for label, subjects in enumerate(KINDS):
        for subject in subjects.split():
            writer.writerows([frame.format(subject), subject, label] for frame in chance.sample(FRAMES, 3))
