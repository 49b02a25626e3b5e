"""Generated scans, for a run without data. The proteins share a rule, so pretraining has something to carry over."""

import numpy as np
import pandas as pd

from trainables.tasks.variants.proteins import AMINO_ACIDS, Protein

LENGTH = 48
VARIANTS = 500


def synthetic_scans() -> tuple[pd.DataFrame, list[Protein]]:
    """A table of `protein`, `variant`, `score`, `label` and `mechanism`, and the four wild types.

    A substitution harms in proportion to its change in two made-up properties and to how buried its site is. Buried
    sites recur as in a helix and favour oily residues. Harm adds up over mutations, and the score saturates.
    """
    random = np.random.default_rng(0)
    oiliness, size = random.normal(size=(2, len(AMINO_ACIDS)))
    proteins = []
    rows = []
    for name in ("alpha", "beta", "gamma", "delta"):
        burial = np.cos(2 * np.pi * (np.arange(LENGTH) / 3.6 + random.random()))
        wild = (2 * burial[:, None] * oiliness + random.gumbel(size=(LENGTH, len(AMINO_ACIDS)))).argmax(1)
        sensitivity = np.exp(burial + 0.4 * random.normal(size=LENGTH))
        proteins.append(Protein(name, "".join(AMINO_ACIDS[residue] for residue in wild)))
        for _ in range(VARIANTS):
            sites = np.sort(random.choice(LENGTH, size=random.choice([1, 2], p=[0.7, 0.3]), replace=False))
            old = wild[sites]
            new = (old + random.integers(1, len(AMINO_ACIDS), size=len(sites))) % len(AMINO_ACIDS)
            harm = sensitivity[sites] @ (abs(oiliness[new] - oiliness[old]) + 0.5 * abs(size[new] - size[old]))
            score = -np.tanh(harm / 4) + 0.05 * random.normal()
            text = ",".join(
                f"{AMINO_ACIDS[a]}{site + 1}{AMINO_ACIDS[b]}" for a, site, b in zip(old, sites, new, strict=True)
            )
            mechanism = "gain" if size[new].sum() > size[old].sum() else "loss"
            rows.append((name, text, score, *(("harmful", mechanism) if score < -0.7 else ("benign", None))))
    table = pd.DataFrame(rows, columns=["protein", "variant", "score", "label", "mechanism"])
    return table.drop_duplicates(["protein", "variant"]), proteins
