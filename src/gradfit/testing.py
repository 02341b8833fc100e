"""The checkers as assertions, for pytest. A failure reads as the checker's report."""

from collections.abc import Callable
from functools import wraps

from gradfit._checks.boosting import check_loss_derivatives
from gradfit._checks.derivatives import check_hessian, check_jacobian, check_vjp
from gradfit._checks.gradient import check_gradient
from gradfit._checks.loss import check_loss
from gradfit._checks.mistakes import Check
from gradfit._checks.optimizer import check_optimizer
from gradfit._exceptions import issue_warning

__tracebackhide__ = True  # pytest leaves this module's frames out of a failure


def _make_assertion[**P](run_check: Callable[P, Check]) -> Callable[P, None]:
    @wraps(run_check, assigned=())
    def assert_ok(*args: P.args, **kwargs: P.kwargs) -> None:
        if not (check := run_check(*args, **kwargs)).ok:
            raise AssertionError(repr(check))
        for note in getattr(check, "notes", ()):
            if note.startswith("Warning: "):
                issue_warning(UserWarning(note.removeprefix("Warning: ")))

    assert_ok.__name__ = assert_ok.__qualname__ = run_check.__name__.replace("check", "assert")
    assert_ok.__doc__ = f"""Assert that `{run_check.__name__}` finds no mistake.

    It takes the same arguments.

    Raises:
        AssertionError: With the check's report as its message.
    """
    return assert_ok


assert_gradient = _make_assertion(check_gradient)
assert_jacobian = _make_assertion(check_jacobian)
assert_hessian = _make_assertion(check_hessian)
assert_vjp = _make_assertion(check_vjp)
assert_loss = _make_assertion(check_loss)
assert_loss_derivatives = _make_assertion(check_loss_derivatives)
assert_optimizer = _make_assertion(check_optimizer)
