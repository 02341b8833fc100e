"""The options of `fit`, validated."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from gradfit._validation.arguments import validate_boolean, validate_integer, validate_positive


@dataclass
class FitOptions:
    steps: int = 1000
    tol: float | None = None
    batch_size: int | None = None
    seed: int = 0
    standardize: bool = False
    validation: tuple[object, object] | None = None
    record_every: int | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        self.steps = validate_integer(self.steps, "steps", minimum=0)
        self.seed = validate_integer(self.seed, "seed", minimum=0)
        self.standardize = validate_boolean(self.standardize, "standardize")
        if self.tol is not None:
            self.tol = validate_positive(self.tol, "tol", allow_zero=True)
        if self.batch_size is not None:
            self.batch_size = validate_integer(self.batch_size, "batch_size", minimum=1)
        if self.record_every is not None:
            self.record_every = validate_integer(self.record_every, "record_every", minimum=1)
        if self.progress is not None:
            self.progress = validate_boolean(self.progress, "progress")
        is_pair = isinstance(self.validation, tuple | list) and len(self.validation) == 2
        if self.validation is not None and not is_pair:
            raise TypeError("validation must be a pair: validation=(x_test, y_test).")

    @staticmethod
    def from_mapping(options: Mapping[str, Any]) -> FitOptions:
        names = [field.name for field in fields(FitOptions)]
        for name in options.keys() - names:
            raise TypeError(f"there is no option {name!r} here. Choose from {', '.join(names)}.")
        return FitOptions(**options)
