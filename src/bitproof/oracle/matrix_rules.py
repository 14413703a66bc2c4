"""One step of torch's Adafactor and Muon on a whole matrix, in float64."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bitproof.oracle.elements import Array
from bitproof.oracle.optimizers import WEIGHT, State

_STRONG = 0.02  # of the norm. Along a weaker singular vector, bf16's roundings decide the update


def adafactor(
    state: State, g: Array, settings: Mapping[str, Any], smallest: float
) -> tuple[dict[str, Array], Array]:
    """The new state and the change of the weight. `smallest` is the epsilon of its dtype."""
    w, lr, count = state[WEIGHT], float(settings["lr"]), float(state.get("step", 0)) + 1
    g = -g if settings["maximize"] else g
    floor, least = (smallest if own is None else own for own in settings["eps"])
    share = count ** settings["beta2_decay"]
    rows, columns = (
        (1 - share) * state.get(name, 0) + share * np.mean(g**2, axis=axis, keepdims=True)
        for name, axis in (("row_var", 1), ("col_var", 0))
    )
    update = g / np.sqrt(np.maximum(rows @ columns / max(rows.mean(), floor), floor**2))
    update /= max(1, np.sqrt(np.mean(update**2)) / settings["d"])
    rate = max(least, np.sqrt(np.mean(w**2))) * min(lr, count**-0.5)
    return {"row_var": rows, "col_var": columns}, -rate * update - lr * settings["weight_decay"] * w


def muon(
    state: State, g: Array, change: Array, settings: Mapping[str, Any]
) -> tuple[dict[str, Array], Array, Array]:
    """The new state, and the mean size of `change` along the strong singular vectors: as it is, and
    as it should be. The iteration moves each singular value, and leaves the vectors as they are.
    """
    momentum, lr = settings["momentum"], float(settings["lr"])
    buffer = momentum * state.get("momentum_buffer", 0) + (1 - momentum) * g
    source = (1 - momentum) * g + momentum * buffer if settings["nesterov"] else buffer
    left, values, right = np.linalg.svd(
        source / max(np.linalg.norm(source), settings["eps"]), full_matrices=False
    )
    strong = values > _STRONG
    a, b, c = settings["ns_coefficients"]
    for _ in range(settings["ns_steps"]):
        values = a * values + b * values**3 + c * values**5
    rows, columns = g.shape
    adjusted = max(1, rows / columns) ** 0.5
    if settings["adjust_lr_fn"] == "match_rms_adamw":
        adjusted = 0.2 * max(rows, columns) ** 0.5
    update = change + lr * settings["weight_decay"] * state[WEIGHT]
    found = ((left[:, strong].T @ update) * right[strong]).sum(axis=1)
    return {"momentum_buffer": buffer}, found.mean(), -lr * adjusted * values[strong].mean()
