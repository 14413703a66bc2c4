"""LayerNorm and RMSNorm in float64. Their bits differ between stacks, so checks use a tolerance."""

from dataclasses import dataclass

import numpy as np

from bitproof.oracle.elements import Array


def row_mean(x: Array) -> Array:
    return x.mean(axis=1, keepdims=True)


@dataclass(frozen=True)
class Norm:
    """LayerNorm, or RMSNorm where `beta` is None."""

    gamma: Array
    beta: Array | None
    eps: float = 1e-5

    def standardize(self, x: Array) -> tuple[Array, Array]:
        """x with unit variance in each row, and rstd, the factor that scaled each row."""
        centered = self._center(x.astype(np.float64))
        rstd = 1 / np.sqrt(row_mean(centered**2) + self.eps)
        return centered * rstd, rstd

    def forward(self, x: Array) -> Array:
        scaled: Array = self.standardize(x)[0] * self.gamma.astype(np.float64)
        return scaled if self.beta is None else scaled + self.beta.astype(np.float64)

    def backward(self, x: Array, grad: Array) -> dict[str, Array]:
        unit, rstd = self.standardize(x)
        grad = grad.astype(np.float64)
        inner = grad * self.gamma.astype(np.float64)
        grads = {
            "dgrad": rstd * (self._center(inner) - unit * row_mean(inner * unit)),
            "gamma_grad": (grad * unit).sum(axis=0),
        }
        return grads if self.beta is None else {**grads, "beta_grad": grad.sum(axis=0)}

    def _center(self, x: Array) -> Array:
        return x if self.beta is None else x - row_mean(x)
