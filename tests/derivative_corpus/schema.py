"""The record types of the corpus."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    """A forward function and a hand-derived derivative, with a label.

    `build()` returns `(fn, derivative, args, kwargs)`. For `kind="gradient"`, `fn` returns a
    scalar and `derivative` returns a pytree like `args[0]`; if `derivative` is `True`, `fn`
    returns `(value, gradient)`. For `kind="objective"`, `fn` returns each row's loss and
    `derivative` returns each row's `(gradient, hessian)`.

    For a wrong JAX case, `lines` holds the `(file base name, line number)` pairs of the forward
    operations whose derivative is wrong. It is empty for all other cases.
    """

    name: str
    family: str
    kind: str
    backend: str
    dtype: str
    is_right: bool
    slip: str | None
    lines: frozenset[tuple[str, int]]
    build: Callable


@dataclass(frozen=True)
class Slip:
    """One mistake: the replacement of `old` by `new` in the source of a correct derivative.

    `steps` lists, separated by spaces, the `# step:` markers of the affected forward lines.
    """

    description: str
    steps: str
    old: str
    new: str


@dataclass(frozen=True)
class Model:
    """A loss, its correct derivative and the slips that apply to that derivative.

    The first parameter of `derivative` is the array module, `numpy` or `jax.numpy`.
    `make_inputs(sampler)` returns `(args, kwargs)`. `jax_forward` is `None` for NumPy-only models.
    """

    name: str
    family: str
    jax_forward: Callable | None
    numpy_forward: Callable
    derivative: Callable
    make_inputs: Callable
    slips: tuple[Slip, ...] = ()

    @property
    def kind(self):
        return "objective" if self.family == "boosting" else "gradient"
