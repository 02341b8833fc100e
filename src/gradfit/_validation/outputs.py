"""Validate the shapes and types that a model, a loss and a penalty return."""

import jax
import jax.numpy as jnp
import numpy as np


def validate_same_shape(
    prediction_shape: tuple[int, ...], target_shape: tuple[int, ...], subject: str
) -> None:
    """Raise unless the shapes are equal. `subject` starts the message: "the model returned"."""
    if prediction_shape == target_shape:
        return
    message = f"{subject} shape {prediction_shape}, but y has shape {target_shape}."
    if target_shape == (*prediction_shape, 1) or prediction_shape == (*target_shape, 1):
        column = "y" if len(target_shape) > len(prediction_shape) else "predictions"
        raise ValueError(
            f"{message} Subtracting them would broadcast, and fit the wrong thing. "
            f"Use {column}[..., 0]."
        )
    raise ValueError(f"{message} There must be one prediction for each target.")


def has_more_columns(prediction_shape: tuple[int, ...], target_shape: tuple[int, ...]) -> bool:
    """Return whether there are several predictions for each target, as logits for a label."""
    rest, last = prediction_shape[:-1], prediction_shape[-1:]
    return bool(rest) and last > (1,) and target_shape in (rest, (*rest, 1))


def validate_label_shape(logit_shape: tuple[int, ...], label_shape: tuple[int, ...]) -> None:
    if logit_shape[:-1] != label_shape or logit_shape[-1:] < (2,):
        raise ValueError(
            "softmax needs logits of shape (n, k) for k classes, and labels of shape (n,), but "
            f"they have shapes {logit_shape} and {label_shape}. Return a column for each class, "
            "and pass one label for each row."
        )


def validate_predictions(predictions: object, targets: object, is_builtin_loss: bool) -> None:
    """Require real predictions that match the targets, where both are single arrays."""
    leaves, target_leaves = jax.tree.leaves(predictions), jax.tree.leaves(targets)
    if not leaves:
        raise TypeError(
            f"the model returned {describe_value(predictions)}. Return the predictions."
        )
    if any(jnp.issubdtype(leaf.dtype, jnp.complexfloating) for leaf in leaves):
        raise TypeError(
            "the model returned complex numbers. Return their real and imaginary parts."
        )
    if hasattr(predictions, "shape") and hasattr(targets, "shape"):
        shapes = leaves[0].shape, target_leaves[0].shape
        if is_builtin_loss or not has_more_columns(*shapes):
            validate_same_shape(*shapes, "the model returned")
    elif is_builtin_loss:
        raise TypeError(
            f"the model returned {describe_value(predictions)}, but this loss needs one array. "
            "Pass a loss of your own that reads its entries."
        )


def describe_invalid_loss(
    output: object, predictions: object, targets: object, intermediate_shapes: set[tuple[int, ...]]
) -> str | None:
    """Return what is wrong with the shapes in a loss, or None if nothing is."""
    shapes = [leaf.shape for leaf in jax.tree.leaves((targets, predictions))]
    n = shapes[0][0]
    # A loss may pair any entry of a dict with any other, so a column can meet a vector.
    if n > 1 and {(n,), (n, 1)} <= set(shapes) and (n, n) in intermediate_shapes - set(shapes):
        return (
            f"the loss combines shape {(n, 1)} with shape {(n,)}, which broadcasts to {(n, n)} and "
            "fits the wrong thing. Flatten the column with [:, 0], in the model or in y."
        )
    remedy = "Return a scalar, or one value for each row or element."
    if not isinstance(output, jax.ShapeDtypeStruct):
        return f"the loss returned {describe_value(output)}. {remedy}"
    if jnp.issubdtype(output.dtype, jnp.complexfloating):
        return "the loss returned complex numbers. Return their absolute values or squares."
    if output.shape in ((), *shapes, (n,), (n, 1)):
        return None
    return (
        f"the loss returned shape {output.shape} for targets of shape {shapes[0]}. {remedy} "
        "Look for a column of shape (n, 1) broadcast against (n,), or a sum over the wrong axis."
    )


def validate_scalar_output(output: object, subject: str) -> None:
    if getattr(output, "shape", None) != ():
        raise ValueError(
            f"{subject} returned {describe_value(output)}, not a scalar. Add it up with jnp.sum."
        )


def describe_value(value: object) -> str:
    """Return "None", "shape (3,)" or "a dict"."""
    if value is None:
        return "None"
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct)
    return f"shape {value.shape}" if is_array else f"a {type(value).__name__}"
