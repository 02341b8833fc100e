"""How well the variance of each estimate is itself known, as the degrees of freedom of a t.

A sandwich or a bootstrap takes an estimate's variance from the rows that determine it. A dummy for
g rows gets g − 1 degrees of freedom, however many other rows there are.

Reference: Bell and McCaffrey (2002), "Bias reduction in standard errors for linear regression with
multi-stage samples".
"""

from dataclasses import dataclass

import jax
import numpy as np

from gradfit._inference.influence import MIN_COMPLEMENT
from gradfit._inference.linearization import LinearizedFit

MAX_KEPT_ROWS = 1000
"""The rows of highest leverage are kept. The rest are taken to have normal influences."""
MIN_SCALED_ROWS = 4
"""A factor allows for rare extreme rows, which so small a group seldom has."""
MIN_TIED_SHARE = 0.75
MAX_UNSEEN_SHARE = 0.05
"""The part of a variance that may belong to rows which are fitted exactly, and so hide it."""


@dataclass(frozen=True, eq=False)
class EffectiveRows:
    """A contrast c of the parameters weights the kept rows' errors by `rows @ transform @ c`."""

    transform: np.ndarray
    rows: np.ndarray
    counts: np.ndarray
    complements: np.ndarray
    """1 − leverage."""
    targets: np.ndarray
    other_count: float

    @staticmethod
    def from_fit(fit: LinearizedFit, precisions: np.ndarray) -> EffectiveRows:
        """`precisions` has the weight of each prediction, or of each row."""
        counts = np.broadcast_to(fit.counts, fit.is_active.shape).ravel()
        rows = (fit.jacobian * np.sqrt(precisions * fit.is_active / fit.counts)).reshape(
            fit.size, -1
        )
        inverse_root = np.linalg.inv(np.linalg.cholesky((rows * counts) @ rows.T))
        rows = inverse_root @ rows
        leverage = np.einsum("pe,pe->e", rows, rows)
        kept = np.argpartition(-leverage, min(MAX_KEPT_ROWS, len(leverage) - 1))[:MAX_KEPT_ROWS]
        kept = kept[leverage[kept] > 0]
        other_count = float(counts[leverage > 0].sum() - counts[kept].sum())
        complements = (1 - leverage[kept]).clip(0)
        y = np.asarray(jax.tree.leaves(fit.traced.data.y)[0]).reshape(len(fit.counts), -1)
        is_paired = y.shape == fit.is_active.shape
        targets = y.ravel()[kept] if is_paired else y[kept // fit.is_active.shape[1], 0]
        transform = inverse_root @ fit.basis.T
        return EffectiveRows(
            transform, rows[:, kept].T, counts[kept], complements, targets, other_count
        )

    def count(self, contrasts: np.ndarray) -> np.ndarray:
        """Return Satterthwaite's approximation for each column of `contrasts`."""
        chunks = np.array_split(self.transform @ contrasts, 1 + contrasts.shape[1] // 4096, axis=1)
        return np.concatenate(list(map(self._count_chunk, chunks)))

    def find_tied(self) -> np.ndarray:
        """Return the parameters that rest on a group of equal targets, which shows no variance."""
        influences = (self.rows @ self.transform) ** 2
        is_member = influences > influences.max(axis=0) / 10
        shares = self.counts @ (influences * is_member) / np.sum(self.transform**2, axis=0)
        targets = np.where(is_member, self.targets[:, None], np.nan)
        is_equal = np.fmin.reduce(targets, axis=0) == np.fmax.reduce(targets, axis=0)
        return is_equal & (shares > MIN_TIED_SHARE) & (self.counts @ is_member > 1)

    @np.errstate(all="ignore")
    def _count_chunk(self, vectors: np.ndarray) -> np.ndarray:
        norms = np.hypot.reduce(vectors, axis=0, initial=0)
        shares = (self.rows @ (vectors / norms)) ** 2
        other_share = (1 - self.counts @ shares).clip(0) * (self.other_count > 0)
        weights = self.counts * self.complements
        spread = weights @ shares**2 + 3 * other_share**2 / max(self.other_count, 1)
        unseen_share = (self.complements < MIN_COMPLEMENT) @ shares
        counts = np.where(
            unseen_share > MAX_UNSEEN_SHARE, 0, (weights @ shares + other_share) ** 2 / spread
        )
        return np.where(norms > 0, counts, np.inf)


@dataclass(frozen=True, eq=False)
class DegreesOfFreedom:
    """`factor` × the effective rows + `offset`, up to `maximum`. Without `rows`, that maximum."""

    maximum: float = np.inf
    rows: EffectiveRows | None = None
    factor: float = 1.0
    offset: float = 0.0
    min_rows: float = 0.0
    """With fewer effective rows, no interval holds its level."""

    def compute(self, contrasts: np.ndarray) -> np.ndarray:
        """Return NaN for a contrast that too few rows determine."""
        if self.rows is None:
            return np.full(contrasts.shape[1], self.maximum)
        counts = self.rows.count(contrasts)
        adjusted = (
            np.maximum(self.factor * counts, np.minimum(counts, MIN_SCALED_ROWS)) + self.offset
        )
        return np.where(counts < self.min_rows, np.nan, np.minimum(adjusted, self.maximum))


def compute_kurtosis(fit: LinearizedFit, precisions: np.ndarray) -> float:
    """Return that of the loss's slopes. If it is high, a few rows carry the sandwich's variance."""
    if not fit.slopes.any():
        return 1.0
    scaled = np.where(fit.is_active, fit.slopes / np.sqrt(precisions * fit.counts), 0)
    squares = (scaled / np.abs(scaled).max(axis=0)) ** 2
    fourth, second = (np.sum(fit.counts * squares**power, axis=0) for power in (2, 1))
    return float(np.nanmean(fit.observation_counts * fourth / second**2))
