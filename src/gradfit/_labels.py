"""Recognise targets that are class labels. All data are held as floats, so these are cast back."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from gradfit import losses, models
from gradfit._dtypes import get_widest_float
from gradfit._parameters import ParameterSpec
from gradfit._sharding import Array, view_as_numpy
from gradfit._tracing.traced_function import to_abstract, trace_user_function
from gradfit._tracing.traced_objective import is_builtin
from gradfit._validation.arrays import Targets
from gradfit.core.objective import Loss, Model, Pytree

RENUMBER_REMEDY = "Number the classes from 0, as np.unique(y, return_inverse=True)[1] does."


class Labels(NamedTuple):
    """The targets that the loss receives as integers."""

    keys: tuple[str | None, ...]
    """The entries of a dict y, or only None for an array."""
    class_count: int | None = None
    """Set if the labels are exactly the indices of the predictions' columns."""

    def convert(self, targets: Pytree) -> Pytree:
        if isinstance(targets, dict):
            return {k: jnp.asarray(v, int) if k in self.keys else v for k, v in targets.items()}
        return cast("jax.Array", targets).astype(int)

    def bind(self, loss: Loss) -> Loss:
        return loss if is_builtin(loss) else lambda p, targets: loss(p, self.convert(targets))

    def validate(self, y: Targets) -> None:
        """Refuse a label that a cast would truncate, or that an index would clamp or wrap."""
        for key in self.keys:
            values = view_as_numpy(y[cast("str", key)] if isinstance(y, dict) else y)
            is_invalid, expected = values % 1 != 0, "a whole number"
            if self.class_count is not None:
                is_invalid |= (values < 0) | (values >= self.class_count)
                expected += f" from 0 to {self.class_count - 1}, one for each column of predictions"
            if is_invalid.any():
                index = np.unravel_index(int(is_invalid.argmax()), values.shape)
                raise ValueError(
                    f"{'y' if key is None else f'y[{key!r}]'} is {float(values[index]):g} at row "
                    f"{index[0]}, but a label must be {expected}. {RENUMBER_REMEDY}"
                )


def find_labels(
    model: Model,
    loss: Loss,
    parameters: ParameterSpec,
    x: Array,
    y: Targets,
    is_default_init: bool,
) -> Labels | None:
    """Return None if the loss takes y as floats. The default init needs a column for each class."""
    if loss is not losses.softmax and is_builtin(loss):
        return None
    array = None if isinstance(y, dict) else y
    if loss is losses.softmax and is_default_init and array is not None:
        return Labels((None,), count_classes(array))
    entries = y.items() if isinstance(y, dict) else [(None, y)]
    labels = Labels(
        tuple(key for key, values in entries if loss is losses.softmax or is_whole(values))
    )

    def predict(fitted: Pytree, x: jax.Array) -> Pytree:
        return model(parameters.restore_fixed(fitted), x)

    def accepts(loss: Loss, predictions: object) -> bool:
        return _get_output(loss, predictions, to_abstract(y, get_widest_float())) is not None

    floats = to_abstract((parameters.fitted_init, x), get_widest_float())
    if not labels.keys or (predictions := _get_output(predict, *floats)) is None:
        return None
    shape = cast("Sequence[int]", getattr(predictions, "shape", ()))
    if array is None or shape[:-1] != array.shape:
        if loss is losses.softmax or accepts(loss, predictions):
            return None
        if accepts(labels.bind(loss), predictions):
            return labels
        if not (is_default_init and array is not None and array.ndim == 1 and array.max() < len(x)):
            return None
        logits = jax.ShapeDtypeStruct((len(x), max(2, int(array.max()) + 1)), get_widest_float())
        return Labels((None,), count_classes(array)) if accepts(labels.bind(loss), logits) else None

    indices, takes_integers = Labels((None,), shape[-1]), accepts(labels.bind(loss), predictions)
    if loss is losses.softmax or 0 <= array.min() <= array.max() < shape[-1]:
        return indices if takes_integers else None
    needs_integers = takes_integers and not accepts(loss, predictions)
    if _confuses_labels(labels.bind(loss) if needs_integers else loss, np.unique(array), shape[1:]):
        return indices  # `validate` then names the label
    return labels if needs_integers else None


def bind_example_labels(loss: Loss, predictions: Pytree, y: Pytree) -> Loss:
    """Pass integers to a loss whose example targets index the columns of its predictions."""
    if isinstance(predictions, np.ndarray) and isinstance(y, np.ndarray) and is_whole(y):
        bound = Labels((None,)).bind(loss)
        if predictions.shape[:-1] == y.shape and _get_output(bound, predictions, y) is not None:
            return bound
    return loss


def count_classes(y: Array) -> int:
    """Require the labels 0 to k − 1, each on some row, and return k."""
    if y.ndim != 1:
        remedy = "Pass y[:, 0]." if y[0].size == 1 else "For one-hot rows, pass y.argmax(axis=1)."
        raise ValueError(f"y has shape {y.shape}, but labels have shape ({len(y)},). {remedy}")
    Labels((None,)).validate(y)
    present = np.unique(y)
    if len(present) < 2:
        raise ValueError(f"every label is {present[0]:g}. Add rows of another class.")
    if present[0] < 0:
        raise ValueError(f"y has the label {present[0]:g}, which is negative. {RENUMBER_REMEDY}")
    if (is_shifted := present != np.arange(len(present))).any():
        raise ValueError(
            f"the labels go up to {present[-1]:g}, but no row has the label {is_shifted.argmax()}, "
            f"so the logit of that class has no optimum. {RENUMBER_REMEDY}"
        )
    return len(present)


def make_linear_init(x: Array, class_count: int) -> dict[str, np.ndarray]:
    return models.linear_init(x, np.empty((0, class_count)))


def is_whole(values: Array) -> bool:
    """The first rows settle it for most arrays that are not."""
    values = view_as_numpy(values)
    return all(bool((part == part.round()).all()) for part in (values[:16], values))


def _get_output(function: Callable[..., object], *args: object) -> object:
    """Return the abstract result, or None if the function raises. A later trace reports why."""
    try:
        return trace_user_function(function, *args).output
    except Exception:
        return None


def _confuses_labels(loss: Loss, labels: np.ndarray, row_shape: Sequence[int]) -> bool:
    """Return whether a label is out of range: JAX then clamps it, wraps it, or gives NaN or 0."""
    class_count = row_shape[-1]
    if len(labels) > class_count + 1 or len(row_shape) > 1:
        return False
    labels = np.union1d(labels, labels[labels < 0] + class_count)  # what an index wraps them to
    row = np.linspace(1, 2, class_count, dtype=get_widest_float())[None] / (1.5 * class_count)
    evaluate = jax.value_and_grad(lambda *args: jnp.sum(loss(*args)))
    if _get_output(evaluate, row, row[:, 0]) is None:
        return False
    results = np.array([np.append(*evaluate(row, jnp.full(1, y, row.dtype))) for y in labels])
    is_finite = np.isfinite(results).all(axis=1)
    is_lost = ~is_finite | (~results[:, 1:].any(axis=1) & (labels == class_count))
    return bool(is_finite.any() and is_lost.any()) or len(np.unique(results, axis=0)) < len(labels)
