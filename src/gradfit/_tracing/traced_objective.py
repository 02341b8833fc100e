"""Trace a model, a loss and a penalty, and validate that they compose."""

import hashlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradfit import losses, models
from gradfit._dtypes import get_matmul_precision
from gradfit._exceptions import UntraceableFunctionError
from gradfit._loss_declarations import get_declaration
from gradfit._pytree import Params, TreeStructure
from gradfit._tracing.jaxprs import get_shape
from gradfit._tracing.row_analysis import RowProperties, analyze_rows
from gradfit._tracing.traced_function import (
    TracedFunction,
    are_traces_equal,
    to_abstract,
    trace_pure_function,
    trace_user_function,
)
from gradfit._validation import outputs
from gradfit.core.objective import Data, Loss, Objective, Penalty, Pytree
from gradfit.penalties import Shrinkage

TRACING_ERRORS = (
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
)


class RowTraces(NamedTuple):
    """A model or a loss, traced on all rows and on one.

    Mapping `one_row` over rows serves weights, minibatches and new data without another trace.
    """

    all_rows: TracedFunction
    one_row: TracedFunction | None
    """None if the function does not run on one row."""
    several_rows: TracedFunction | None
    """What `one_row` is compared with: `all_rows`, or a trace on two rows if the data have one."""

    @property
    def is_shared(self) -> tuple[bool, ...]:
        """For each output of a model, whether all rows share it, as they do a noise scale."""
        row_axis = get_shape(self.all_rows.program.jaxpr.invars[-1])[:1]
        types = self.all_rows.program.output_types
        return tuple(self.one_row is not None and t.shape[:1] != row_axis for t in types)

    def analyze_rows(self, first_row_argument: int) -> RowProperties:
        if self.one_row is None or self.several_rows is None:
            return RowProperties()
        return analyze_rows(self.several_rows, self.one_row, first_row_argument)


class TracedObjective(NamedTuple):
    """The three functions as they were at one moment, in one dtype."""

    model: RowTraces
    loss: RowTraces
    penalty: TracedFunction | None

    @property
    def functions(self) -> list[TracedFunction]:
        """The model and the loss on all rows, and the penalty if there is one."""
        return list(filter(None, (self.model.all_rows, self.loss.all_rows, self.penalty)))

    @property
    def primitive_names(self) -> set[str]:
        return {name for function in self.functions for name in function.program.primitive_names}


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["one_row"],
    meta_fields=["row_shapes", "is_collapsed"],
)
@dataclass(frozen=True)
class RowwiseModel:
    """A model on any number of rows, from its trace on one."""

    one_row: TracedFunction
    row_shapes: tuple[tuple[int, ...], ...]
    is_collapsed: tuple[bool, ...]
    """For each output, whether it is returned once, and not for each row."""

    @staticmethod
    def from_traces(traces: RowTraces, repeats_shared: bool = True) -> RowwiseModel:
        """A loss on single rows needs a shared output repeated for each of them."""
        assert traces.one_row is not None
        pairs = list(zip(traces.all_rows.program.output_types, traces.is_shared, strict=True))
        return RowwiseModel(
            traces.one_row,
            tuple(leaf.shape if is_shared else leaf.shape[1:] for leaf, is_shared in pairs),
            tuple(is_shared and not repeats_shared for _, is_shared in pairs),
        )

    def __call__(self, params: Params, x: jax.Array) -> Pytree:
        leaves, structure = jax.tree.flatten(
            jax.vmap(lambda row: self.one_row(params, row[None]))(x)
        )
        # The shapes are those of the trace on all rows, since a squeeze drops a single row's axis.
        return structure.unflatten(
            leaf[0] if is_collapsed else leaf.reshape(len(x), *shape)
            for leaf, shape, is_collapsed in zip(
                leaves, self.row_shapes, self.is_collapsed, strict=True
            )
        )


def repeat_shared(predictions: Pytree, is_shared: Sequence[bool], row_count: int) -> Pytree:
    """Give each shared output a row axis."""
    leaves, structure = jax.tree.flatten(predictions)
    return structure.unflatten(
        jnp.broadcast_to(leaf, (row_count, *leaf.shape)) if shared else leaf
        for leaf, shared in zip(leaves, is_shared, strict=True)
    )


def is_builtin(function: object) -> bool:
    """Return whether this is one of gradfit's own functions, which read no mutable state."""
    is_model = any(function is model for model in (models.linear, models.polynomial, models.mlp))
    return is_model or type(function) is Shrinkage or get_declaration(function) is not None


def trace_objective(
    functions: Objective,
    params: Params,
    data: Data,
    dtype: np.dtype,
    previous: TracedObjective | None = None,
) -> TracedObjective:
    """Trace each function once. Where `previous` holds an equal trace, that is reused whole."""
    leaves, structure = jax.tree.flatten((params, data.x, data.y))
    signature = functions, structure, tuple(leaf.shape for leaf in leaves), dtype
    if all(is_builtin(function) for function in functions if function is not None):
        return _trace_builtin_objective(*signature, get_matmul_precision())
    return _trace_objective(*signature, previous)


@lru_cache(maxsize=128)
def _trace_builtin_objective(
    functions: Objective,
    structure: TreeStructure,
    shapes: Sequence[tuple[int, ...]],
    dtype: np.dtype,
    _precision: str | None,
) -> TracedObjective:
    return _trace_objective(functions, structure, shapes, dtype, None)


def _trace_objective(
    functions: Objective,
    structure: TreeStructure,
    shapes: Sequence[tuple[int, ...]],
    dtype: np.dtype,
    previous: TracedObjective | None,
) -> TracedObjective:
    params, x, y = structure.unflatten(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    model = trace_by_rows(
        functions.model, "the model", (params,), (x,), previous and previous.model
    )
    predictions = model.all_rows.output
    if functions.loss is losses.softmax and hasattr(predictions, "shape"):
        outputs.validate_label_shape(predictions.shape, y.shape)
    else:
        outputs.validate_predictions(predictions, y, is_builtin(functions.loss))
    loss = trace_by_rows(
        functions.loss,
        "the loss",
        (),
        (predictions, y),
        previous and previous.loss,
        allows_shared=any(model.is_shared),
    )
    _validate_square_predictions(functions.loss, predictions, y)
    if message := outputs.describe_invalid_loss(
        loss.all_rows.output, predictions, y, loss.all_rows.program.shapes
    ):
        raise ValueError(message)
    return TracedObjective(
        model, loss, trace_penalty(functions.penalty, params, previous and previous.penalty)
    )


def trace_penalty(
    penalty: Penalty | None, params: Params, previous: TracedFunction | None = None
) -> TracedFunction | None:
    if penalty is None:
        return None
    traced = trace_and_explain(penalty, "the penalty", params, like=previous)
    outputs.validate_scalar_output(traced.output, "the penalty")
    return previous if previous is not None and are_traces_equal(traced, previous) else traced


def trace_by_rows(
    function: Callable[..., object],
    subject: str,
    shared_args: tuple[object, ...],
    row_args: tuple[object, ...],
    previous: RowTraces | None = None,
    allows_shared: bool = False,
) -> RowTraces:
    """Trace `function(*shared_args, *row_args)`, on all rows and on one.

    With `allows_shared`, a leaf of `row_args` that has no row axis is passed whole in both.
    """
    like = previous and previous.all_rows
    all_rows = trace_and_explain(function, subject, *shared_args, *row_args, like=like)
    if previous is not None and are_traces_equal(all_rows, previous.all_rows):
        return previous
    row_axes = [leaf.shape[:1] for leaf in jax.tree.leaves(row_args)]
    if len(set(row_axes)) > 1 and not allows_shared:
        return RowTraces(all_rows, None, None)
    is_one_row = row_axes[-1] == (1,)
    other_args = jax.tree.map(
        lambda a: to_abstract(a, row_count=1 + is_one_row) if a.shape[:1] == row_axes[-1] else a,
        row_args,
    )
    try:
        other = _trace_function(function, *shared_args, *other_args, like=all_rows)
    except Exception:  # the function needs all rows; what it raises is its own business
        return RowTraces(all_rows, None, None)
    one_row, several_rows = (all_rows, other) if is_one_row else (other, all_rows)
    if shared_args and not _has_row_outputs(one_row, several_rows, not is_one_row):
        return RowTraces(all_rows, None, None)
    return RowTraces(all_rows, one_row, several_rows)


def trace_and_explain(
    function: Callable[..., object], subject: str, *args: object, like: TracedFunction | None = None
) -> TracedFunction:
    """Trace a function. If that fails, add the cause and the remedy to the error."""
    try:
        return _trace_function(function, *args, like=like)
    except Exception as error:
        reason = describe_tracing_error(error, subject) or _describe_misuse(error, subject, args)
        if reason:
            raise UntraceableFunctionError(reason) from error
        shapes = ", ".join(str(jax.tree.map(np.shape, argument)) for argument in args)
        hint = {
            "the model": " Parameters come before x, and a data frame arrives as an array: write "
            "x[:, 0] for its first column.",
            "the loss": " To pair each target with several predictions, write targets[:, None]. "
            "models.linear has several outputs if init gives its intercept several values.",
        }.get(subject, "")
        error.add_note(f"gradfit called {subject} with arguments of shapes {shapes}.{hint}")
        raise


def describe_tracing_error(error: Exception, subject: str) -> str | None:
    """Return what a function did that JAX cannot trace, or None for an error of another kind."""
    # Code for one number fails on a whole array with NumPy's plain ValueError or TypeError,
    # before JAX can raise one of its own. Only the text tells those from any other.
    is_branch = "truth value of an array" in str(error)
    is_conversion = "Only scalar arrays" in str(error)
    if is_branch or isinstance(error, jax.errors.TracerBoolConversionError):
        cause = "uses a Python if, while, max or min on an array"
        remedy = "Use jnp.where(condition, a, b), jnp.maximum or jnp.minimum."
    elif isinstance(error, jax.errors.TracerArrayConversionError):
        cause = "calls NumPy on an array"
        remedy = "Use jax.numpy instead: jnp.abs for np.abs, and so on."
    elif isinstance(error, jax.errors.NonConcreteBooleanIndexError):
        cause = "selects values with a mask, so that their number depends on the data"
        remedy = "Use jnp.where(mask, values, 0) in place of values[mask]."
    elif is_conversion or isinstance(error, TRACING_ERRORS):
        cause = "turns an array into a Python number, as float(), .item() and math do"
        remedy = "Keep it an array, and use jnp.exp for math.exp, and so on."
    else:
        return None
    return f"{subject} {cause}, which JAX cannot trace. {remedy}"


def _describe_misuse(error: Exception, subject: str, args: Sequence[object]) -> str | None:
    """Return the remedy for an argument that is used as another type than it arrives as."""
    data, text = "y" if subject == "the loss" else "x", str(error)
    is_loss_check = subject == "The loss"  # whose default examples are arrays, with its own note
    if not is_loss_check and (match := re.search(r"string indexing; got idx=(.+)", text)):
        return (
            f"{subject} indexes an array with the name {match[1]}. A data frame arrives as an "
            f"array with its columns in order, so write {data}[:, k], with k = "
            f"list(frame.columns).index({match[1]})."
        )
    if "Indexer must have integer" in text:
        return (
            f"{subject} indexes with floats. All data arrive as floats, so cast the column back, "
            f"as in {data}[:, 0].astype(int)."
        )
    if isinstance(error, TypeError) and re.search(r"scalar index|'list'|'tuple'|sequence", text):
        for path, leaf in jax.tree.leaves_with_path(args[0]):
            if len(path) > 1 and isinstance(path[-1], jax.tree_util.SequenceKey) and not leaf.shape:
                return (
                    f"{subject} uses a list as an array: init{jax.tree_util.keystr(path[:-1])} is "
                    "a Python list, whose numbers are separate leaves. Wrap it in np.array."
                )
    return None


def compute_operations_digest(traces: object) -> str:
    """Hash the operations of some traces, without their constants, in a way that a pickle keeps."""
    nodes = jax.tree.leaves(traces, is_leaf=lambda node: isinstance(node, TracedFunction))
    text = "".join(str(node.program.jaxpr) for node in nodes)
    return hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", text).encode()).hexdigest()


def _trace_function(
    function: Callable[..., object], *args: object, like: TracedFunction | None
) -> TracedFunction:
    if is_builtin(function):
        return trace_pure_function(function, *args)
    return trace_user_function(function, *args, like=like)


def _has_row_outputs(
    one_row: TracedFunction, several_rows: TracedFunction, allows_shared: bool
) -> bool:
    """Return whether some outputs have a row axis, and the others' shapes ignore the rows."""
    if one_row.program.output_tree != several_rows.program.output_tree:
        return False
    row_axis = get_shape(several_rows.program.jaxpr.invars[-1])[:1]
    pairs = list(zip(one_row.program.output_types, several_rows.program.output_types, strict=True))
    return any(whole.shape[:1] == row_axis for _, whole in pairs) and all(
        single.size == math.prod(whole.shape[1:])
        if whole.shape[:1] == row_axis
        else allows_shared and single.shape == whole.shape
        for single, whole in pairs
    )


def _validate_square_predictions(loss: Loss, predictions: Any, y: Any) -> None:
    """With n rows and n columns, y of shape (n,) would broadcast along the wrong axis."""
    shape = getattr(predictions, "shape", ())
    if len(shape) == 2 and shape[:1] == shape[1:] == getattr(y, "shape", None):
        trace_and_explain(loss, "the loss", *to_abstract((predictions, y), row_count=len(y) + 1))
