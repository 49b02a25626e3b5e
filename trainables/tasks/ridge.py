"""The linear baseline of the tasks that map one array to another."""

from collections.abc import Callable

import torch
from torch import Tensor

MOST_VALUES = 2**25


def fit_ridge(x: Tensor, y: Tensor) -> Callable[[Tensor], Tensor] | None:
    """Ridge regression from each row of x to that row of y, its penalty chosen by leave-one-out error.

    None if the data or the coefficients would hold more than `MOST_VALUES` numbers: a report must stay cheap.
    """
    from sklearn.linear_model import RidgeCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if len(x) < 2 or max(x.numel(), y.numel(), x[0].numel() * y[0].numel()) > MOST_VALUES:
        return None
    ridge = make_pipeline(StandardScaler(), RidgeCV(alphas=[10 ** (power / 2) for power in range(-6, 11)]))
    ridge.fit(x.flatten(1).double().numpy(), y.flatten(1).double().numpy())
    return lambda new: torch.from_numpy(ridge.predict(new.flatten(1).double().numpy())).reshape(-1, *y.shape[1:])
