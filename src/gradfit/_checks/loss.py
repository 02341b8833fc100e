"""Check a custom loss before fitting with it."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

from gradfit import losses
from gradfit._checks.loss_properties import measure_properties
from gradfit._checks.mistakes import Check, Mistake
from gradfit._dtypes import get_widest_float, is_close
from gradfit._exceptions import UntraceableFunctionError
from gradfit._formatting import format_count, format_list, get_function_name
from gradfit._labels import bind_example_labels
from gradfit._loss_declarations import get_declaration
from gradfit._reports import Report
from gradfit._tracing.analysis import analyze_jaxpr
from gradfit._tracing.loss_faults import FAULT_FINDERS
from gradfit._tracing.loss_probe import LossProbe
from gradfit._tracing.row_analysis import Reduction
from gradfit._tracing.row_structure import measure_reduction
from gradfit._tracing.traced_function import TracedFunction, to_abstract
from gradfit._tracing.traced_objective import RowTraces, trace_and_explain, trace_by_rows
from gradfit._validation import outputs
from gradfit._validation.arguments import validate_function
from gradfit._validation.arrays import validate_array
from gradfit.core.objective import Loss

type _Examples = np.ndarray | dict[str, _Examples]

# Between 0 and 1 these are valid labels, counts and measurements alike, and exact in any dtype.
DEFAULT_TARGETS = np.array([5, 11, 3, 8, 13, 6, 9]) / 16
PRECISION_DEPENDENT_FAULTS = ("nan_gradient", "overflow")


@dataclass(frozen=True, eq=False, repr=False)
class LossCheck(Check):
    """The `mistakes` in a loss, and the properties of one without any. None means unknown."""

    name: str
    reduction: str | None = None
    """"sum" or "mean" over the rows. None if it is neither, or is not proved to be one."""
    symmetric: bool | None = None
    convex: bool | None = None
    """True only with a proof, for the example targets. False only with a counterexample."""
    kinked: bool | None = None
    _depends_on_targets: bool = False

    def _build_report(self) -> Report:
        if not self.ok:
            title = f"The loss {self.name} has {format_count(len(self.mistakes), 'mistake')}"
            return Report(title, [f"{m.kind}: {m.message}" for m in self.mistakes])
        adjectives = [
            if_true if value else if_false
            for value, if_true, if_false in (
                (self.symmetric, "symmetric", "asymmetric"),
                (self.convex, "convex", "not convex"),
                (self.kinked, "kinked", "smooth"),
            )
            if value is not None
        ]
        sentences = [f"It is a {self.reduction} over the rows."]
        if self.reduction is None:
            sentences = [
                "It is not proved to be a sum or a mean over the rows, which weights and "
                "minibatches need."
            ]
        if adjectives:
            scope = "For the example targets, it" if self._depends_on_targets else "It"
            sentences.append(f"{scope} is {format_list(adjectives)}.")
        if self.convex is None:
            sentences.append("Its convexity could be neither proved nor refuted.")
        return Report(f"The loss {self.name} is sound", [" ".join(sentences)])


def check_loss(loss: Loss, predictions: object = None, targets: object = None) -> LossCheck:
    """Evaluate a loss at zero, tiny and huge residuals of both signs, in float64 and float32.

    Args:
        loss: A function `loss(predictions, targets)`.
        predictions: Example predictions, for a loss that needs other values, shapes or dicts.
        targets: Example targets. The default is a flat array between 0 and 1.

    Returns:
        The `mistakes`, each with its cause and its remedy, or else the loss's properties.

    >>> import jax.numpy as jnp
    >>> [m.kind for m in check_loss(lambda p, y: jnp.linalg.norm(p - y)).mistakes]
    ['nan_gradient']
    >>> check_loss(lambda p, y: jnp.abs(p - y)).kinked
    True
    """
    validate_function(loss, "loss", "loss(predictions, targets)", 2)
    name, has_examples = get_function_name(loss), predictions is not None or targets is not None
    if loss is losses.softmax and not has_examples:
        predictions, targets = (
            np.outer(DEFAULT_TARGETS, [1, -1, 0]),
            np.arange(len(DEFAULT_TARGETS)) % 3,
        )
    examples, widest = prepare_examples(predictions, targets), get_widest_float()
    loss = bind_example_labels(loss, *examples)
    if mistake := _find_shape_mismatch(*examples):
        return LossCheck((mistake,), name)
    try:
        traces = trace_by_rows(loss, "The loss", (), to_abstract(examples, widest))
    except UntraceableFunctionError as error:
        return LossCheck((Mistake("not_traceable", str(error)),), name)
    except Exception as error:
        if not has_examples:
            error.add_note(
                "check_loss tried flat arrays. If the loss needs other shapes, or dicts, pass "
                "examples: check_loss(loss, predictions, targets)."
            )
        raise
    probes = [LossProbe(traces.all_rows, *examples, widest)]
    if mistake := _find_output_mistake(traces.all_rows, probes[0]):
        return LossCheck((mistake,), name)

    if widest != (narrow := np.dtype(np.float32)):
        traced = trace_and_explain(
            loss, "The loss", *to_abstract(examples, narrow), like=traces.all_rows
        )
        probes.append(LossProbe(traced, *examples, narrow))
    mistakes = []
    for kind, find in FAULT_FINDERS.items():
        messages = map(find, probes if kind in PRECISION_DEPENDENT_FAULTS else probes[:1])
        if message := next(filter(None, messages), None):
            mistakes.append(Mistake(kind, message))
    if mistakes:
        return LossCheck(tuple(mistakes), name)

    declaration, reduction = get_declaration(loss), _find_reduction(traces, probes[0])
    properties = measure_properties(
        traces.all_rows, probes[0], bool(declaration and declaration.is_convex)
    )
    is_general = declaration or analyze_jaxpr(traces.all_rows.program).is_function_of_residual
    return LossCheck((), name, reduction and reduction.value, *properties, not is_general)


def prepare_examples(predictions: object, targets: object) -> tuple[_Examples, _Examples]:
    if predictions is None and targets is None:
        return DEFAULT_TARGETS[::-1] - 1 / 32, DEFAULT_TARGETS
    if predictions is None:
        if isinstance(targets := _validate_examples(targets, "targets"), dict):
            raise ValueError("pass predictions too: there is no default for a dict of targets.")
        return 0.75 * targets + 0.125, targets
    predictions = _validate_examples(predictions, "predictions")
    if targets is not None:
        return predictions, _validate_examples(targets, "targets")
    if isinstance(predictions, dict):
        raise ValueError("pass targets too: there is no default for a dict of predictions.")
    return predictions, np.resize(DEFAULT_TARGETS, predictions.shape)


def _validate_examples(values: object, name: str) -> _Examples:
    if isinstance(values, Mapping):
        return {key: _validate_examples(entry, f"{name}[{key!r}]") for key, entry in values.items()}
    return np.asarray(validate_array(values, name).values)


def _find_shape_mismatch(predictions: _Examples, targets: _Examples) -> Mistake | None:
    try:
        if not (isinstance(predictions, dict) or isinstance(targets, dict)):
            shapes = predictions.shape, targets.shape
            if not outputs.has_more_columns(*shapes):
                outputs.validate_same_shape(*shapes, "The predictions have")
    except ValueError as error:
        return Mistake("shape", str(error))
    return None


def _find_output_mistake(loss: TracedFunction, probe: LossProbe) -> Mistake | None:
    predictions, targets = probe.get_arguments(probe.predictions)
    message = outputs.describe_invalid_loss(loss.output, predictions, targets, loss.program.shapes)
    if not message and _ignores_pairing(loss, probe):
        message = (
            "the loss compares every prediction with every target, so their order makes no "
            "difference to it. Look for a column of shape (n, 1) broadcast against (n,)."
        )
    return Mistake("shape", message[0].upper() + message[1:]) if message else None


def _ignores_pairing(loss: TracedFunction, probe: LossProbe) -> bool:
    row_count = len(jax.tree.leaves(probe.targets)[0])
    is_flat = probe.has_residuals and probe.layout.shapes == ((row_count,),)
    if not (is_flat and np.ptp(probe.origin) and (row_count, row_count) in loss.program.shapes):
        return False
    predictions = np.linspace(0.1, 0.9, row_count)
    permuted = [probe.value(predictions[::-1]), probe.value(np.roll(predictions, 1))]
    return is_close(permuted, probe.value(predictions))


def _find_reduction(traces: RowTraces, probe: LossProbe) -> Reduction | None:
    """Measure the reduction only if the analysis met no operation that mixes rows."""
    properties = traces.analyze_rows(0)
    if not properties.is_undecided:
        return properties.reduction
    noise = np.random.RandomState(0).uniform(-1, 1, len(probe.predictions))
    points = [probe.get_arguments(probe.predictions + size * noise)[0] for size in (0, 0.1, 10)]
    return measure_reduction(traces, points, probe.targets)
