"""What `sigma=` requires of a loss: that it is a multiple of the sum of squared residuals."""

import jax
import jax.numpy as jnp
import numpy as np

from gradfit import losses
from gradfit._formatting import get_function_name
from gradfit._sharding import Array
from gradfit._tracing.analysis import analyze_jaxpr
from gradfit._tracing.forms import read_quadratic_form
from gradfit._tracing.traced_function import to_abstract
from gradfit._tracing.traced_objective import trace_by_rows
from gradfit._validation.outputs import validate_same_shape
from gradfit.core.objective import Loss


def require_squared_error(loss: Loss, y: Array) -> None:
    if loss is losses.mse or loss is losses.sse:
        return
    traces = trace_by_rows(loss, "the loss", (), to_abstract((y, y)))
    row_loss, zeros, form = traces.one_row, np.zeros((1, *y.shape[1:]), y.dtype), None
    is_rowwise = row_loss is not None and traces.analyze_rows(0).reduction is not None
    if is_rowwise and row_loss and analyze_jaxpr(row_loss.program).is_function_of_residual:
        form = read_quadratic_form(row_loss, zeros, zeros)
    if form is None or form.center.any() or form.weights.size > 1 or not form.weights.all():
        raise ValueError(
            f"sigma holds the standard deviations for a squared error, but the loss "
            f"{get_function_name(loss)} is not the sum or the mean of (predictions − y)². Use "
            'losses.mse or losses.sse. For another loss, pass y={"value": y, "sigma": sigma}, and '
            "divide the residuals by it in your own loss."
        )


def divide_residuals(loss: Loss, sigma: Array) -> Loss:
    """Return the loss of residuals / sigma, for a sigma that varies within a row."""

    def compute_scaled_loss(predictions: jax.Array, targets: jax.Array) -> jax.typing.ArrayLike:
        validate_same_shape(jnp.shape(predictions), sigma.shape, "the model returned")
        scaled = (predictions - targets) / sigma.astype(targets.dtype)
        return loss(scaled, jnp.zeros_like(scaled))

    return compute_scaled_loss
