"""A family of update rules that holds SGD, momentum, Adagrad, RMSProp, Adam, and slips in them.

An optimiser is identified by the member that reproduces its updates.
"""

from collections.abc import Iterator
from copy import replace
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import least_squares
lazy from scipy.special import expit, logit

MATCH_TOLERANCE = 1e-5


class Run(NamedTuple):
    """A row for each step, and a column for each parameter."""

    grads: np.ndarray
    params: np.ndarray
    updates: np.ndarray

    def compute_errors(self, updates: np.ndarray) -> np.ndarray:
        """Relative to each parameter's updates, and to the rounding of a difference of two."""
        sizes = np.sqrt(np.mean(self.updates**2, axis=0)) + 1e-9 * np.abs(self.params).max(axis=0)
        return np.nan_to_num(
            (updates - self.updates) / (sizes + 1e-300), nan=1e9, posinf=1e9, neginf=-1e9
        ).ravel()

    def matches(self, updates: np.ndarray) -> bool:
        return bool(np.abs(self.compute_errors(updates)).max() < MATCH_TOLERANCE)


class Rule(NamedTuple):
    """The update is −rate × (m / (√v + eps) + decay × params), for the moments m and v."""

    first: str = "none"
    """m is the gradient ("none"), a decaying sum of them ("sum") or their average ("average")."""
    second: str = "none"
    """v is absent, the sum of the squares from `initial`, or their average."""
    nesterov: bool = False
    corrects_first: bool = False
    corrects_second: bool = False
    eps_position: str = "outside"
    """Or "inside" the root, or "early": outside it, but before the bias correction."""
    decay_kind: str = "none"
    """Or "decoupled", or "coupled": added to the gradient."""
    lost: str = ""
    """Which of m, v and the step count t are not carried to the next step."""
    count_offset: int = 0
    stores_corrected: bool = False
    rate: float = 1.0
    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-8
    initial: float = 0.1
    decay: float = 0.0

    @property
    def constants(self) -> list[str]:
        """The names of those that it uses."""
        is_used = {
            "rate": True,
            "b1": self.first != "none",
            "b2": self.second == "average",
            "eps": self.second != "none",
            "initial": self.second == "sum",
            "decay": self.decay_kind != "none",
        }
        return [name for name, used in is_used.items() if used]

    @np.errstate(all="ignore")
    def compute_updates(self, run: Run) -> np.ndarray:
        grads = run.grads + self.decay * run.params * (self.decay_kind == "coupled")
        counts = np.arange(len(grads))[:, None] * ("t" not in self.lost) + 1 + self.count_offset
        m = grads
        if self.first != "none":
            weight = 1 - self.b1 if self.first == "average" else 1
            m = self._accumulate(weight * grads, self.b1 * ("m" not in self.lost), counts)
            m = self.b1 * m + weight * grads if self.nesterov else m
            m = m / (1 - self.b1**counts) if self.corrects_first else m
        if self.second == "sum":
            v = self.initial + self._accumulate(grads**2, 1.0 * ("v" not in self.lost), counts)
        else:
            v = self._accumulate((1 - self.b2) * grads**2, self.b2 * ("v" not in self.lost), counts)
        correction = 1 - self.b2**counts if self.corrects_second else 1.0
        denominators = {
            "outside": np.sqrt(v / correction) + self.eps,
            "inside": np.sqrt(v / correction + self.eps),
            "early": (np.sqrt(v) + self.eps) / np.sqrt(correction),
        }
        direction = m if self.second == "none" else m / denominators[self.eps_position]
        return -self.rate * (direction + self.decay * run.params * (self.decay_kind == "decoupled"))

    def fit_constants(self, run: Run) -> Rule | None:
        """Return the rule of this form that reproduces the run, if there is one."""
        if run.matches(self.compute_updates(run)):
            return self
        names = self.constants[1:]

        def build(vector: np.ndarray) -> Rule:
            values = {
                n: expit(v) if n in ("b1", "b2") else np.exp(v)
                for n, v in zip(names, vector, strict=True)
            }
            unit = replace(self, rate=1.0, **values)
            ratios = run.updates / unit.compute_updates(run)
            return replace(unit, rate=float(np.nan_to_num(np.median(ratios))))

        def compute_errors(vector: np.ndarray) -> np.ndarray:
            return np.arcsinh(run.compute_errors(build(vector).compute_updates(run)))

        starts = [
            np.array(
                [(logit if n in ("b1", "b2") else np.log)(getattr(rule, n) or 1e-3) for n in names]
            )
            for rule in self._generate_starts()
        ]
        with np.errstate(all="ignore"):
            start = min(starts, key=lambda vector: np.sum(compute_errors(vector) ** 2))
            rule = build(
                least_squares(compute_errors, start, max_nfev=40, gtol=1e-12).x if names else start
            )
        return rule if run.matches(rule.compute_updates(run)) else None

    def _accumulate(self, terms: np.ndarray, factor: float, counts: np.ndarray) -> np.ndarray:
        sums, carried = np.empty_like(terms), 0.0
        for step, term in enumerate(terms):
            sums[step] = factor * carried + term
            carried = sums[step] / (1 - factor ** counts[step] if self.stores_corrected else 1)
        return sums

    def _generate_starts(self) -> Iterator[Rule]:
        for b1, b2 in (
            (self.b1, self.b2),
            (self.b2, self.b1),
            (0.9, 0.9),
            (0.5, 0.99),
            (0.1, 0.001),
            (0.99, 0.99),
        ):
            for eps in (self.eps, 1e-4, 1e-14):
                yield replace(self, b1=b1, b2=b2, eps=eps)


_ADAM = Rule("average", "average", corrects_first=True, corrects_second=True)
STANDARD_RULES = (
    *(Rule(), Rule("sum"), Rule("sum", nesterov=True), _ADAM),
    replace(_ADAM, decay_kind="decoupled", decay=1e-2),
    *(Rule(second="average", eps_position=position, b2=0.9) for position in ("inside", "outside")),
    Rule(second="sum", eps_position="inside", eps=1e-7),
    *(replace(rule, decay_kind="coupled", decay=1e-2) for rule in (_ADAM, Rule("sum"), Rule())),
)
