"""What quantizing does to a tensor, apart from any verdict."""

import numpy as np

from bitproof.oracle import Array, QuantizedArray
from bitproof.oracle.tensor import as_matrix

OUTLIER = 6  # times the tensor's RMS


@np.errstate(all="ignore")
def figures_of(x: Array, q: QuantizedArray) -> dict[str, float]:
    """The relative error, the shares that underflow and are outliers, and the amax over the RMS.

    A tensor that is all zeros, or not all finite, has none.
    """
    sizes = np.abs(as_matrix(x).astype(np.float64))
    values = np.abs(q.exact())
    norm = np.linalg.norm(sizes)
    rms = norm / np.sqrt(sizes.size)
    found = {
        "error": np.linalg.norm(values - sizes) / norm,
        "underflow": np.sum((values == 0) & (sizes > 0)) / np.sum(sizes > 0),
        "outliers": np.sum(sizes > OUTLIER * rms) / np.float64(sizes.size),
        "peak": sizes.max(initial=0) / rms,
    }
    return {n: float(v) for n, v in found.items()} if np.isfinite([*found.values()]).all() else {}
