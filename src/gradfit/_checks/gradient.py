"""Check a hand-derived gradient. The other derivatives' checks reduce to this one."""

from collections.abc import Callable
from typing import Any, Literal

from gradfit._checks.comparison import GradientCheck, compare_gradients
from gradfit._checks.functions import Arguments, CheckedFunction
from gradfit._pytree import Params
from gradfit._validation.arguments import validate_function
from gradfit._validation.outputs import describe_value

type ManualDerivative = Callable[..., object] | Literal[True]


def check_gradient(
    fn: Callable[..., object],
    gradient: ManualDerivative | None,
    params: Params,
    *args: object,
    **kwargs: object,
) -> GradientCheck:
    """Compare `gradient(params, *args)` with the true gradient of `fn`, and name any mistake.

    They are compared at `params`, at seeded points around it and on both sides of each branch, each
    element on its own scale. The reference is autodiff, which central differences
    (f(θ + h) − f(θ − h)) / 2h confirm. For a NumPy function it is those differences alone.

    Args:
        fn: A scalar function, in JAX or NumPy. Only in JAX can a mistake be traced to its line.
        gradient: Its gradient, in JAX or in NumPy with loops. True if `fn` returns
            `(value, gradient)`. With None, autodiff itself is compared with finite differences.
        params: Any pytree, inside the domain of `fn`.
        *args: Passed on to both functions.
        **kwargs: Passed on to both functions.

    Returns:
        The `mistakes`, and the Taylor remainders of both gradients.

    >>> import jax.numpy as jnp
    >>> check = check_gradient(lambda w: jnp.sum(w**2), lambda w: w, jnp.zeros(3))
    >>> print(check.mistakes[0].message)  # doctest: +ELLIPSIS
    The gradient for params is 0.5 times the true one. The 2 from the square is missing...
    """
    arguments = Arguments(args, kwargs)
    validate_call(fn, "fn", arguments)
    if gradient is True:
        fn, gradient = split_pair(fn)
    elif gradient is not None:
        validate_call(gradient, "gradient", arguments)
    function = CheckedFunction(fn, params, arguments)
    if gradient is None and not function.has_autodiff:
        raise TypeError(
            "fn calls NumPy or converts an array to a number, so it has no autodiff to check. "
            "Pass its gradient, or write it with jax.numpy."
        )
    return compare_gradients(function, gradient)


def validate_call(function: object, name: str, arguments: Arguments) -> None:
    signature = f"{name}(params, *args{', **kwargs' * bool(arguments.kwargs)})"
    validate_function(function, name, signature, 1 + len(arguments.args), arguments.kwargs)


def split_pair(fn: Callable[..., Any]) -> tuple[Callable[..., object], Callable[..., object]]:
    """Return the two functions that make up one which returns a value and its derivative."""

    def select(index: int) -> Callable[..., object]:
        def call(*args: object, **kwargs: object) -> object:
            if not isinstance(pair := fn(*args, **kwargs), tuple | list) or len(pair) != 2:
                raise ValueError(
                    "with True for the derivative, fn must return (value, derivative), but it "
                    f"returned {describe_value(pair)}."
                )
            return pair[index]

        return call

    return select(0), select(1)
