"""Two default tabular sweeps: scikit-learn's breast-cancer table as CSV, and a generated table with a non-linear rule.

python benchmarks/tabular.py
"""

from pathlib import Path

import numpy as np
import pandas as pd


def write_generated_table(path: Path, seed: int, rows: int = 2000) -> None:
    """Synthetic customers with an ID, text columns, a date and gaps. `churn` depends on products of the columns."""
    random = np.random.default_rng(seed)
    usage, age = random.normal(size=(2, rows))
    plan = random.choice(["basic", "plus", "pro"], rows)
    region = random.choice(["north", "south", "east", "west"], rows)
    risk = (
        2.5 * usage * np.where(plan == "basic", -1, 1) + 1.5 * (age**2 - 1) + 2 * np.sin(2 * age) * (region == "north")
    )
    table = pd.DataFrame(
        {
            "customer_id": [f"C{number:05d}" for number in range(rows)],
            "usage_gb": (40 + 10 * usage).round(1),
            "age": (45 + 9 * age).round(),
            "plan": plan,
            "region": region,
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(1500, size=rows), unit="D"),
            "churn": np.where(risk + 0.5 * random.logistic(size=rows) > 0, "yes", "no"),
        }
    )
    for name in ("usage_gb", "age", "region"):
        table[name] = table[name].mask(random.random(rows) < 0.05)
    table.to_csv(path, index=False)
