"""What the checkers report."""

from dataclasses import dataclass

from gradfit._reports import Printable


@dataclass(frozen=True)
class Mistake:
    """One thing that is wrong. An attribute is None where it does not apply, or is not known."""

    kind: str
    message: str
    leaf: str | None = None
    """The parameter that it affects, or the first of `leaves`."""
    operation: str | None = None
    """The operation whose derivative is wrong, such as "tanh"."""
    location: str | None = None
    """The file and line of that operation, such as "model.py:12"."""
    factor: float | None = None
    """The multiple of the true value that the leaves, the term or the step has."""
    leaves: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.leaf is not None and not self.leaves:
            object.__setattr__(self, "leaves", (self.leaf,))


@dataclass(frozen=True, eq=False, repr=False)
class Check(Printable):
    mistakes: tuple[Mistake, ...]

    @property
    def ok(self) -> bool:
        """Whether there is no mistake. This is also the result's truth value."""
        return not self.mistakes

    def __bool__(self) -> bool:
        return self.ok
