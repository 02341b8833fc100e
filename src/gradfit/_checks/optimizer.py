"""Compare a hand-written optimiser with a reference, and name the slip that explains the gap."""

from collections.abc import Iterator
from copy import replace
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import optax

from gradfit._checks.mistakes import Check, Mistake
from gradfit._checks.update_rules import MATCH_TOLERANCE, STANDARD_RULES, Rule, Run
from gradfit._descent.optimizers import validate_optimizer
from gradfit._descent.python_loop import convert_to_tree, flatten_updates
from gradfit._descent.side_effects import inspect_optimizer
from gradfit._dtypes import get_widest_float
from gradfit._formatting import format_count, format_list, format_number
from gradfit._pytree import FlatLayout
from gradfit._reports import Report

STEP_COUNT = 24
GRADIENT_SIZES = np.array([1, 1, 3, 1e3, 0.1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 1e-9])
"""An epsilon shows only where the gradients are as small as it, or as its root."""
_SIZE = len(GRADIENT_SIZES)
LAYOUTS = (
    FlatLayout.from_pytree({"intercept": 0.0, "slope": np.zeros(_SIZE - 1)}),
    FlatLayout.from_pytree(np.zeros(_SIZE)),
    FlatLayout.from_pytree({"b": 0.0, "w": np.zeros(_SIZE - 1)}),
    FlatLayout.from_pytree([np.zeros(1), np.zeros(_SIZE - 1)]),
)
_CONSTANT_NAMES = {
    "b1": "the first moment's decay, b1,",
    "b2": "the second moment's decay, b2,",
    "eps": "epsilon",
    "initial": "the initial sum of squares",
    "decay": "the weight decay",
}
USED_STATE_NOTE = (
    "This optimiser may keep state in Python. If it has run before, it started this check from "
    "that state, so check a new instance."
)
_STATE_NAMES = {"m": "the momentum", "v": "the average or sum of squares", "t": "the step count"}


@dataclass(frozen=True, eq=False, repr=False)
class OptimizerCheck(Check):
    """The `mistakes` in an optimiser. It is `ok` if its updates are the reference's."""

    notes: tuple[str, ...] = ()

    def _build_report(self) -> Report:
        outcome = "is right" if self.ok else f"has {format_count(len(self.mistakes), 'mistake')}"
        summary = (
            f"Compared {STEP_COUNT} updates with the reference's, on seeded gradients of sizes "
            "from "
            f"{format_number(GRADIENT_SIZES.min())} to {format_number(GRADIENT_SIZES.max())}."
        )
        messages = [f"{mistake.kind}: {mistake.message}" for mistake in self.mistakes]
        return Report(f"The optimiser {outcome}", [*messages, *self.notes, summary])


class _Slip(NamedTuple):
    changes: dict[str, Any]
    kind: str
    message: str


def check_optimizer(
    optimizer: optax.GradientTransformation, reference: optax.GradientTransformation
) -> OptimizerCheck:
    """Give both optimisers the same seeded gradients, and compare their updates.

    A cause is named only if an update rule with that slip reproduces every update.

    Args:
        optimizer: The hand-written one, such as the result of `make_optimizer`.
        reference: What it should equal, with the same settings, such as `optax.adam(0.1)`.

    Returns:
        The `mistakes`.

    >>> import gradfit as gf
    >>> def step(w, grads, velocity):
    ...     return w - 0.1 * (0.9 * velocity + grads), velocity
    >>> optimizer = gf.make_optimizer(step, np.zeros_like)
    >>> check_optimizer(optimizer, optax.sgd(0.1, momentum=0.9)).mistakes[0].kind
    'state'
    """
    validate_optimizer(optimizer)
    validate_optimizer(reference, "reference")
    errors = []
    for layout in LAYOUTS:
        try:
            actual = _run_optimizer(optimizer, layout)
        except Exception as error:  # it may be written for one form of parameters
            errors.append(error)
            continue
        try:
            expected = _run_optimizer(reference, layout, actual.params)
        except TypeError as error:
            raise TypeError(
                f"reference needs more than gradients ({error}). Compare the two on a problem, "
                "with "
                "compare(problem, {...})."
            ) from error
        with np.errstate(all="ignore"):
            mistakes = tuple(_find_mistakes(actual, expected))
        may_be_used = bool(mistakes) and inspect_optimizer(optimizer).keeps_state
        return OptimizerCheck(mistakes, (USED_STATE_NOTE,) * may_be_used)
    errors[0].add_note(
        'check_optimizer passed the parameters as {"intercept": ..., "slope": ...}. It also tried '
        'one array, {"b": ..., "w": ...} and a list, and each raised an error.'
    )
    raise errors[0]


def _run_optimizer(
    optimizer: optax.GradientTransformation, layout: FlatLayout, path: np.ndarray | None = None
) -> Run:
    """Follow its own updates, or else `path`, so that both see the same parameters."""
    rng, effects, dtype = np.random.RandomState(0), inspect_optimizer(optimizer), get_widest_float()
    grads = (GRADIENT_SIZES * (rng.standard_normal((STEP_COUNT, _SIZE)) + 0.5)).astype(dtype)
    grads[-1] = grads[0]  # without any state, the update repeats too
    params, updates = [(GRADIENT_SIZES.clip(max=1) * rng.uniform(0.5, 1, _SIZE)).astype(dtype)], []
    state = optimizer.init(convert_to_tree(layout, effects, params[0]))
    with np.errstate(all="ignore"):
        for step, gradient in enumerate(grads):
            vector = params[-1] if path is None else path[step].astype(dtype)
            gradient, current = (convert_to_tree(layout, effects, v) for v in (gradient, vector))
            update, state = optimizer.update(gradient, state, current)
            updates.append(np.asarray(flatten_updates(layout, update), float))
            params.append((vector + np.nan_to_num(updates[-1], posinf=0, neginf=0)).astype(dtype))
    return Run(
        grads.astype(float),
        np.array(params[:-1], float) if path is None else path,
        np.array(updates),
    )


def _find_mistakes(actual: Run, expected: Run) -> list[Mistake]:
    if expected.matches(actual.updates):
        return []
    ratio = float(np.median(actual.updates / expected.updates))
    if actual.matches(ratio * expected.updates) and ratio:
        return [_describe_factor(ratio, _identify_rule(expected))]
    if not np.isfinite(actual.updates).all():
        step = int((~np.isfinite(actual.updates)).any(axis=1).argmax())
        kind, cause = "wrong", "Look for a root of a negative number, or a division by zero."
        if (
            step == 0
            and (rule := _identify_rule(expected))
            and rule.corrects_first
            and not np.isfinite(actual.updates[0]).any()
        ):
            kind, cause = (
                "bias_correction",
                "If the step count starts at 0, 1 − βᵗ is 0: count from 1.",
            )
        return [Mistake(kind, f"Update {step + 1} is NaN or infinite. {cause}")]
    if (rule := _identify_rule(expected)) and (mistakes := _explain_by_slips(actual, rule)):
        return mistakes
    errors = np.abs(expected.compute_errors(actual.updates)).reshape(STEP_COUNT, -1)
    is_right = errors.max(axis=1) < MATCH_TOLERANCE
    if is_right[0] and actual.matches(np.vstack([actual.updates[:-1], actual.updates[:1]])):
        message = (
            "The same gradient gives the same update at the first step and at the last, so no "
            "state "
            "is carried. Return the new state, and not the one that was passed in."
        )
        return [Mistake("state", message)]
    step = int((~is_right).argmax())
    column = int(errors[step].argmax())
    gradient, yours, true = (
        format_number(a[step, column]) for a in (actual.grads, actual.updates, expected.updates)
    )
    message = (
        f"Update {step + 1} is the first to differ: for a gradient of {gradient} it is {yours}, "
        f"where the reference's is {true}. No single known slip reproduces it."
    )
    return [
        Mistake(
            "wrong", message + " The first is right, so check what the state carries." * bool(step)
        )
    ]


def _identify_rule(run: Run) -> Rule | None:
    return next(filter(None, (rule.fit_constants(run) for rule in STANDARD_RULES)), None)


def _explain_by_slips(actual: Run, rule: Rule) -> list[Mistake]:
    """Try the simplest explanations first: slips alone, constants alone, then both."""
    slips = list(_list_slips(rule))
    pairs = [
        pair
        for pair in combinations(slips, 2)
        if pair[0].changes.keys().isdisjoint(pair[1].changes)
    ]
    for group in (*([slip] for slip in slips), *pairs):
        changed = replace(
            rule, **{name: value for slip in group for name, value in slip.changes.items()}
        )
        if actual.matches(changed.compute_updates(actual)):
            return [Mistake(slip.kind, slip.message) for slip in group]
    for slip in (None, *slips):
        base = replace(rule, **slip.changes) if slip else rule
        if fitted := base.fit_constants(actual):
            return [
                *([Mistake(slip.kind, slip.message)] if slip else []),
                *_compare_constants(fitted, base),
            ]
    return []


def _list_slips(rule: Rule) -> Iterator[_Slip]:
    carried = (
        "m" * (rule.first != "none") + "v" * (rule.second != "none") + "t" * rule.corrects_first
    )
    for size in range(len(carried), 0, -1):
        for lost in combinations(carried, size):
            names = format_list([_STATE_NAMES[name] for name in lost])
            message = (
                f"The state does not carry {names} from one step to the next. Return the new "
                "value, and not the old."
            )
            yield _Slip({"lost": "".join(lost)}, "state", message)
    if rule.corrects_first:
        message = "The state carries the bias-corrected moments. Carry m and v as they were before."
        yield _Slip({"stores_corrected": True}, "state", message)
        for changes, subject in (
            (
                {"corrects_first": False, "corrects_second": False},
                "Both moments lack their bias correction. Divide m by 1 − b1ᵗ, and v by 1 − b2ᵗ.",
            ),
            (
                {"corrects_first": False},
                "The first moment lacks its bias correction. Divide m by 1 − b1ᵗ.",
            ),
            (
                {"corrects_second": False},
                "The second moment lacks its bias correction. Divide v by 1 − b2ᵗ.",
            ),
            (
                {"count_offset": 1},
                "The bias correction counts the first step as t = 2. Count it as 1.",
            ),
        ):
            yield _Slip(changes, "bias_correction", subject)
        yield _Slip(
            {"b1": rule.b2, "b2": rule.b1}, "hyperparameter", "The decays b1 and b2 are swapped."
        )
    elif rule.second == "average":
        yield _Slip(
            {"corrects_second": True},
            "bias_correction",
            "It corrects the bias of v, and the reference does not.",
        )
    if rule.second != "none":
        forms = {
            "outside": "√v + eps",
            "inside": "√(v + eps)",
            "early": "√v + eps before v's bias correction",
        }
        for position in forms.keys() - {rule.eps_position, "early" * (not rule.corrects_second)}:
            message = (
                f"Epsilon is misplaced: it divides by {forms[position]}, and the reference by "
                f"{forms[rule.eps_position]}."
            )
            yield _Slip({"eps_position": position}, "epsilon", message)
        yield _Slip(
            {"eps": 0.0}, "epsilon", f"Epsilon is missing. Divide by {forms[rule.eps_position]}."
        )
    if rule.second == "sum":
        yield _Slip(
            {"initial": 0.0},
            "hyperparameter",
            "The sum of squares starts at 0, and the reference's at "
            f"{format_number(rule.initial, 3)}.",
        )
    if rule.first != "none":
        kinds = ("plain", "Nesterov's")
        message = (
            f"It uses {kinds[not rule.nesterov]} momentum, and the reference "
            f"{kinds[rule.nesterov]}."
        )
        yield _Slip({"nesterov": not rule.nesterov}, "hyperparameter", message)
    if rule.first == "sum":
        yield _Slip(
            {"rate": rule.b1, "b1": rule.rate},
            "hyperparameter",
            "The rate and the momentum are swapped.",
        )
    if rule.decay_kind != "none":
        yield _Slip({"decay_kind": "none"}, "hyperparameter", "The weight decay is missing.")
        other = "coupled" if rule.decay_kind == "decoupled" else "decoupled"
        targets = {"coupled": "the gradient", "decoupled": "the update"}
        message = (
            f"It adds the weight decay to {targets[other]}, and the reference to "
            f"{targets[rule.decay_kind]}."
        )
        yield _Slip({"decay_kind": other}, "hyperparameter", message)


def _compare_constants(actual: Rule, expected: Rule) -> Iterator[Mistake]:
    for name in actual.constants[1:]:
        yours, true = getattr(actual, name), getattr(expected, name)
        if abs(yours - true) > 1e-3 * min(true, abs(1 - true)) * (30 if name == "eps" else 1):
            message = (
                f"It behaves as if {_CONSTANT_NAMES[name]} were {format_number(yours, 4)}, where "
                f"the reference's is {format_number(true, 4)}."
            )
            is_complement = name in ("b1", "b2") and bool(abs(yours + true - 1) < 1e-4)
            yield Mistake(
                "epsilon" if name == "eps" else "hyperparameter",
                message + f" {name} and 1 − {name} are swapped." * is_complement,
            )
    if abs((ratio := actual.rate / expected.rate) - 1) > 1e-3:
        yield _describe_factor(ratio, expected)


def _describe_factor(ratio: float, rule: Rule | None) -> Mistake:
    if abs(ratio + 1) < 1e-4:
        return Mistake(
            "sign",
            "Every update has its sign flipped, so it climbs. Subtract the step.",
            factor=-1.0,
        )
    message = f"Every update is {format_number(ratio, 4)} times the reference's. Check the rate."
    if rule is not None and rule.first != "none":
        if abs(ratio / (1 - rule.b1) - 1) < 1e-4:
            message += (
                " That is 1 − b1, so it may also average the gradients where the reference sums "
                "them."
            )
        elif abs(ratio * (1 - rule.b1) - 1) < 1e-4:
            message += (
                " That is 1 / (1 − b1), so it may also sum the gradients where the reference "
                "averages them."
            )
    return Mistake("factor", message, factor=ratio)
