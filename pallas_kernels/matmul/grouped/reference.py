"""The grouped product in float64 NumPy, which every backend is held to."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def multiply(x: ArrayLike, weights: ArrayLike, group_sizes: ArrayLike) -> NDArray[np.float64]:
    """[sum(group_sizes), out]: the rows that belong to a group, each times that group's matrix."""
    *groups, _ = np.split(np.asarray(x, np.float64), np.cumsum(group_sizes))
    matrices = np.asarray(weights, np.float64)
    return np.concatenate([rows @ matrix for rows, matrix in zip(groups, matrices, strict=True)])
