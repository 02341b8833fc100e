"""Families of user-written losses, penalties and models, and their cases at each data scale.

A `Structure` is one combination of functions. Each function takes a final `Data` argument, which
stands for the constants that a user's function closes over. A `Case` binds a structure to seeded
data at one scale. The `method`, `supports_weights` and `is_quadratic` fields are model-labelled
from the manual and from the algebra of each function.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import gradfit as gf
from tests.properties import reference_solvers as reference
from tests.properties.sampling import (
    COLUMN_COUNT,
    ROW_COUNT,
    SCALES,
    SEED,
    Data,
    Scale,
    create_rng,
    get_group_mask,
)

type Params = dict[str, jax.typing.ArrayLike]
type Loss = Callable[[jax.Array, jax.Array, Data], jax.Array]
type Penalty = Callable[[Params, Data], jax.Array]

NORMAL_EQUATION = "normal equation"
DAMPED_NEWTON = "damped newton"
ACTIVE_SET_NEWTON = "active-set newton"
INTERIOR_POINT = "interior point"

GROUP_SIZE = 4
INTERPOLATION_KNOTS = np.array([-1.5, -0.4, 0.5, 1.5])
PEAK_CENTER = 550.0
ORDERING_STRENGTH = 100.0

# Models


def compute_linear_signal(x: np.ndarray) -> np.ndarray:
    """Return a plane whose first slope differs between two groups, and whose last slope is 0."""
    return 0.5 + x @ np.array([1.0, 3.0, 0.0]) + get_group_mask(len(x)) * x[:, 0]


@dataclass(frozen=True, eq=False)
class Model:
    predict: Callable[[Params, jax.Array], jax.Array]
    create_init: Callable[[Scale], Params]
    # The NumPy design matrix, if the model is linear in its parameters.
    create_design: Callable[[np.ndarray], np.ndarray] | None = None
    compute_signal: Callable[[np.ndarray], np.ndarray] = compute_linear_signal
    noise_scale: float = 0.5


def prepend_ones(x: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(x)), x])


def create_linear_init(scale: Scale) -> Params:
    return {"intercept": 0.0, "slope": np.zeros(COLUMN_COUNT)}


def create_vector_init(scale: Scale) -> Params:
    return {"coefficients": np.zeros(4)}


def predict_linear(params: Params, x: jax.Array) -> jax.Array:
    return params["intercept"] + x @ params["slope"]


def predict_by_einsum(params: Params, x: jax.Array) -> jax.Array:
    return jnp.einsum("ij,j->i", x, params["slope"]) + params["intercept"]


def predict_by_gather(params: Params, x: jax.Array) -> jax.Array:
    return params["coefficients"][jnp.floor(x[:, 1] + 2).astype(int)]


def predict_by_concatenation(params: Params, x: jax.Array) -> jax.Array:
    design = jnp.concatenate([jnp.ones((len(x), 1)), x], axis=1)
    return design @ jnp.concatenate([jnp.atleast_1d(params["intercept"]), params["slope"]])


def predict_by_fori_loop(params: Params, x: jax.Array) -> jax.Array:
    """Evaluate a cubic by Horner's method."""
    coefficients = jnp.asarray(params["coefficients"])
    return lax.fori_loop(
        0, 4, lambda index, value: value * x[:, 1] + coefficients[index], jnp.zeros(len(x))
    )


def predict_by_scan(params: Params, x: jax.Array) -> jax.Array:
    """Filter one column recursively, so each prediction depends on all earlier rows."""

    def update_state(state: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jnp.tanh(params["decay"]) * state + value
        return state, state

    return params["base"] + params["gain"] * lax.scan(update_state, 0.0, x[:, 1])[1]


def compute_peak_distance(x: np.ndarray, center: float) -> np.ndarray:
    """Return the distance in half-widths from `center`, on an axis from 400 to 700."""
    return abs(PEAK_CENTER + 150 / np.sqrt(3) * x[:, 0] - center) / 30


def create_peak_model(compute_profile: Callable[[jax.Array], jax.Array]) -> Model:
    """Create a peak that is zero at every row unless `center` is from 370 to 730."""

    def predict_peak(params: Params, x: jax.Array) -> jax.Array:
        distance = compute_peak_distance(x, params["center"])
        return params["base"] + params["height"] * compute_profile(distance)

    return Model(
        predict_peak,
        lambda scale: {"base": scale.offset, "center": PEAK_CENTER - 5, "height": scale.unit},
        compute_signal=lambda x: np.asarray(
            0.5 + 2 * compute_profile(compute_peak_distance(x, PEAK_CENTER))
        ),
        noise_scale=0.02,
    )


LINEAR_MODEL = Model(predict_linear, create_linear_init, prepend_ones)
STEP_MODEL = Model(
    lambda params, x: params["base"] + params["height"] * (x[:, 0] > params["location"]),
    lambda scale: {"base": scale.offset, "height": scale.unit, "location": 0.2},
    compute_signal=lambda x: 2.0 * (x[:, 0] > 0.3),
)

# Losses


def wrap_residual_loss(function: Callable[[jax.Array, Data], jax.Array]) -> Loss:
    """Convert a function of the residuals `r` to a function of predictions and targets."""
    return lambda predictions, targets, data: function(predictions - targets, data)


def compute_mean_square(predictions: jax.Array, targets: jax.Array, data: Data) -> jax.Array:
    return jnp.mean((predictions - targets) ** 2)


def compute_windowed_square(r: jax.Array, lower: float, upper: float) -> jax.Array:
    return jnp.where((abs(r) > lower) & (abs(r) < upper), 0.1, 1.0) * r**2


def compute_group_maximum(r: jax.Array, data: Data) -> jax.Array:
    in_group = get_group_mask(len(r))
    return jnp.maximum(jnp.mean(r[in_group] ** 2), jnp.mean(r[~in_group] ** 2))


def compute_demeaned_square(r: jax.Array, data: Data) -> jax.Array:
    groups = r.reshape(-1, GROUP_SIZE)
    return ((groups - 0.9 * groups.mean(axis=1, keepdims=True)) ** 2).ravel()


def compute_segment_loss(r: jax.Array, data: Data) -> jax.Array:
    segment_ids = np.arange(len(r)) // GROUP_SIZE
    means = jax.ops.segment_sum(r, segment_ids, len(r) // GROUP_SIZE) / GROUP_SIZE
    return jnp.mean(r**2) + jnp.mean(means**2)


def compute_smoothed_square(r: jax.Array, data: Data) -> jax.Array:
    def update_average(average: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        average = data.strength * average + (1 - data.strength) * value
        return average, average**2

    return lax.scan(update_average, jnp.zeros((), r.dtype), r)[1]


def compute_conditional_loss(r: jax.Array, data: Data) -> jax.Array:
    """Switch from the squared error to the absolute error once all residuals are moderate."""
    return lax.cond(
        jnp.max(abs(r)) < 50 * data.threshold,
        lambda: data.threshold * jnp.mean(abs(r)),
        lambda: jnp.mean(r**2),
    )


def compute_piecewise_loss(r: jax.Array, data: Data) -> jax.Array:
    """Return Huber's loss for positive residuals, and the squared error for negative ones."""
    return jnp.piecewise(
        r,
        [r > data.threshold],
        [lambda value: data.threshold * (2 * value - data.threshold), lambda value: value**2],
    )


def get_breakpoints(data: Data) -> np.ndarray:
    """Return the absolute residuals at which the generated losses change branch."""
    multiples = np.array([0, 1, 1.01, 2, 4, 50, 1e4, 1.1e4])
    return np.append(multiples * data.threshold, [5.0, 40.0])


# Structures


@dataclass(frozen=True, eq=False)
class Structure:
    name: str
    model: Model = LINEAR_MODEL
    loss: Loss = compute_mean_square
    penalty: Penalty | None = None
    # The lower-case substring of `Fit.method` that the manual promises, with "converged".
    method: str | None = None
    # Maps the design matrix and the data to the global optimum.
    solve_reference: Callable[[np.ndarray, Data], np.ndarray] | None = None
    # Whether `weights` must be accepted. Otherwise they may be accepted or refused.
    supports_weights: bool = True
    # Whether the objective is a quadratic function of the parameters.
    is_quadratic: bool = False


def create_quadratic_structure(name: str, **fields: object) -> Structure:
    defaults = {"method": NORMAL_EQUATION, "solve_reference": reference.solve_least_squares}
    return Structure(name, is_quadratic=True, **defaults | fields)


def create_piecewise_linear_structure(
    name: str,
    function: Callable[[jax.Array, Data], jax.Array],
    get_pieces: Callable[[Data], list[tuple[float, float]]],
) -> Structure:
    return Structure(
        name,
        loss=wrap_residual_loss(function),
        method=INTERIOR_POINT,
        solve_reference=lambda design, data: reference.solve_piecewise_linear(
            design, data, get_pieces(data)
        ),
    )


def create_smooth_structure(
    name: str, loss: Loss, derivative: Callable[[np.ndarray], np.ndarray]
) -> Structure:
    return Structure(
        name,
        loss=loss,
        method=DAMPED_NEWTON,
        solve_reference=lambda design, data: reference.solve_smooth_loss(design, data, derivative),
    )


def create_loss_structure(
    name: str, function: Callable[[jax.Array, Data], jax.Array], **fields: object
) -> Structure:
    return Structure(name, loss=wrap_residual_loss(function), **fields)


FAMILIES: dict[str, list[Structure]] = {
    "linear_model": [
        create_quadratic_structure(
            "polyval",
            model=Model(
                lambda params, x: jnp.polyval(params["coefficients"], x[:, 1]),
                create_vector_init,
                lambda x: np.vander(x[:, 1], 4),
            ),
        ),
        create_quadratic_structure(
            "einsum", model=Model(predict_by_einsum, create_linear_init, prepend_ones)
        ),
        create_quadratic_structure(
            "gather",
            model=Model(
                predict_by_gather,
                create_vector_init,
                lambda x: np.eye(4)[np.digitize(x[:, 1], [-1, 0, 1])],
            ),
        ),
        create_quadratic_structure(
            "interp",
            model=Model(
                lambda params, x: jnp.interp(x[:, 1], INTERPOLATION_KNOTS, params["coefficients"]),
                create_vector_init,
                lambda x: np.column_stack(
                    [np.interp(x[:, 1], INTERPOLATION_KNOTS, basis) for basis in np.eye(4)]
                ),
            ),
        ),
        create_quadratic_structure(
            "concatenate", model=Model(predict_by_concatenation, create_linear_init, prepend_ones)
        ),
        create_quadratic_structure(
            "centered_columns",
            model=Model(
                lambda params, x: predict_linear(params, x - x.mean(axis=0)),
                create_linear_init,
                lambda x: prepend_ones(x - x.mean(axis=0)),
            ),
            supports_weights=False,
        ),
    ],
    "squared_error": [
        create_quadratic_structure(
            "squared_norm", loss=wrap_residual_loss(lambda r, data: jnp.linalg.norm(r) ** 2)
        ),
        create_quadratic_structure(
            "squared_abs", loss=wrap_residual_loss(lambda r, data: jnp.abs(r) ** 2)
        ),
        create_quadratic_structure("inner_product", loss=wrap_residual_loss(lambda r, data: r @ r)),
        create_quadratic_structure("expanded", loss=lambda p, y, data: p * p - 2 * p * y + y * y),
        create_quadratic_structure(
            "masked",
            loss=wrap_residual_loss(lambda r, data: jnp.where(data.mask, r**2, 0.0)),
            solve_reference=lambda design, data: reference.solve_least_squares(
                design, data, data.mask
            ),
            supports_weights=False,
        ),
        create_quadratic_structure(
            "element_weights",
            loss=wrap_residual_loss(lambda r, data: jnp.sum(data.element_weights * r * r)),
            solve_reference=lambda design, data: reference.solve_least_squares(
                design, data, data.element_weights
            ),
            supports_weights=False,
        ),
        create_quadratic_structure("optax_l2_loss", loss=lambda p, y, data: optax.l2_loss(p, y)),
    ],
    "convex_penalty": [
        create_quadratic_structure(
            "ridge",
            penalty=lambda params, data: data.strength * (params["slope"] @ params["slope"]),
            solve_reference=lambda design, data: reference.solve_least_squares(
                design, data, ridge=data.strength
            ),
        ),
        Structure(
            "lasso",
            penalty=lambda params, data: data.threshold * jnp.abs(params["slope"]).sum(),
            method=ACTIVE_SET_NEWTON,
            solve_reference=lambda design, data: reference.solve_elastic_net(
                design, data, data.threshold
            ),
        ),
        Structure(
            "elastic_net",
            penalty=lambda params, data: (
                data.threshold * jnp.linalg.norm(params["slope"], 1)
                + data.strength * jnp.sum(jnp.square(params["slope"]))
            ),
            method=ACTIVE_SET_NEWTON,
            solve_reference=lambda design, data: reference.solve_elastic_net(
                design, data, data.threshold, data.strength
            ),
        ),
    ],
    "piecewise_linear": [
        create_piecewise_linear_structure(
            "where",
            lambda r, data: jnp.where(r < 0, -data.strength * r, (1 - data.strength) * r),
            lambda data: [(-data.strength, 0), (1 - data.strength, 0)],
        ),
        create_piecewise_linear_structure(
            "maximum",
            lambda r, data: jnp.maximum(-3 * r, r).sum(),
            lambda data: [(-3, 0), (1, 0)],
        ),
        create_piecewise_linear_structure(
            "clip",
            lambda r, data: jnp.abs(r - jnp.clip(r, -data.threshold, data.threshold)),
            lambda data: [(-1, -data.threshold), (0, 0), (1, -data.threshold)],
        ),
        create_piecewise_linear_structure(
            "relu",
            lambda r, data: jax.nn.relu(-r) + jax.nn.relu(r) + 2 * jax.nn.relu(r - data.threshold),
            lambda data: [(-1, 0), (1, 0), (3, -2 * data.threshold)],
        ),
    ],
    "smooth_loss": [
        create_smooth_structure(
            "optax_huber_loss",
            lambda p, y, data: optax.huber_loss(p, y, delta=data.threshold),
            lambda z: np.clip(z, -1, 1),
        ),
        create_smooth_structure(
            "optax_log_cosh",
            lambda p, y, data: optax.log_cosh(p / data.threshold, y / data.threshold),
            np.tanh,
        ),
    ],
    "threshold": [
        create_loss_structure("fixed_window", lambda r, data: compute_windowed_square(r, 5, 40)),
        create_loss_structure(
            "narrow_window",
            lambda r, data: compute_windowed_square(r, data.threshold, 1.01 * data.threshold),
        ),
        create_loss_structure(
            "distant_window",
            lambda r, data: compute_windowed_square(
                r, 1e4 * data.threshold, 1.1e4 * data.threshold
            ),
        ),
        create_loss_structure(
            "truncated_square", lambda r, data: jnp.minimum(r**2, (4 * data.threshold) ** 2)
        ),
        Structure(
            "clipped_model",
            model=Model(
                lambda params, x: jnp.clip(predict_linear(params, x), -1003.0, 1003.0),
                create_linear_init,
            ),
        ),
    ],
    "sort": [
        create_loss_structure(
            "trimmed_mean",
            lambda r, data: jnp.sort(r**2)[: len(r) * 9 // 10].mean(),
            supports_weights=False,
        ),
        create_loss_structure(
            "top_k_mean", lambda r, data: lax.top_k(r**2, 10)[0].mean(), supports_weights=False
        ),
    ],
    "maximum": [
        create_loss_structure(
            "over_rows",
            lambda r, data: jnp.max(jnp.abs(r)),
            solve_reference=lambda design, data: reference.solve_piecewise_linear(
                design, data, [(-1, 0), (1, 0)], is_minimax=True
            ),
            supports_weights=False,
        ),
        create_loss_structure(
            "over_groups",
            compute_group_maximum,
            solve_reference=reference.solve_group_maximum,
            supports_weights=False,
        ),
    ],
    "group_mean": [
        create_loss_structure(
            "reshape", compute_demeaned_square, supports_weights=False, is_quadratic=True
        ),
        create_loss_structure(
            "segment_sum", compute_segment_loss, supports_weights=False, is_quadratic=True
        ),
    ],
    "compact_peak": [
        Structure("triangle", model=create_peak_model(lambda d: jnp.maximum(0, 1 - d))),
        Structure(
            "biweight", model=create_peak_model(lambda d: jnp.where(d < 1, (1 - d**2) ** 2, 0.0))
        ),
    ],
    "jump": [
        create_loss_structure(
            "fixed_charge_loss", lambda r, data: r**2 + data.threshold**2 * (r > 2 * data.threshold)
        ),
        Structure("step_model", model=STEP_MODEL),
        Structure(
            "count_penalty",
            penalty=lambda params, data: (
                data.threshold**2 * jnp.sum(abs(params["slope"]) > data.threshold)
            ),
        ),
    ],
    "control_flow": [
        create_loss_structure(
            "scan_loss", compute_smoothed_square, supports_weights=False, is_quadratic=True
        ),
        create_loss_structure("cond_loss", compute_conditional_loss, supports_weights=False),
        create_loss_structure(
            "piecewise_loss",
            compute_piecewise_loss,
            solve_reference=lambda design, data: reference.solve_smooth_loss(
                design, data, lambda z: np.minimum(z, 1)
            ),
        ),
        create_quadratic_structure(
            "fori_loop_model",
            model=Model(predict_by_fori_loop, create_vector_init, lambda x: np.vander(x[:, 1], 4)),
            method=None,
            supports_weights=False,
        ),
        Structure(
            "scan_model",
            model=Model(
                predict_by_scan,
                lambda scale: {"base": scale.offset, "decay": 0.3, "gain": scale.unit},
            ),
            supports_weights=False,
        ),
    ],
    "coupling_penalty": [
        Structure(
            "ordered_slopes",
            penalty=lambda params, data: (
                ORDERING_STRENGTH
                * jnp.maximum(0, abs(params["slope"][1]) - abs(params["slope"][0])) ** 2
            ),
            solve_reference=lambda design, data: reference.solve_ordered_slopes(
                design, data, ORDERING_STRENGTH
            ),
        ),
        Structure(
            "product_hinge",
            penalty=lambda params, data: jax.nn.relu(
                params["slope"][0] * params["slope"][1] - 2 * data.unit**2
            ),
        ),
        Structure(
            "difference_window",
            penalty=lambda params, data: (
                jax.nn.relu(
                    data.threshold - abs(params["slope"][1] - params["slope"][0] - 1.6 * data.unit)
                )
                ** 2
            ),
        ),
    ],
}

# Cases


@dataclass(frozen=True, eq=False)
class Case:
    """A structure with seeded data at one scale."""

    name: str  # family.structure
    structure: Structure
    scale: Scale
    row_count: int = ROW_COUNT

    def __str__(self) -> str:
        return f"{self.name}-{self.scale.name}"

    @cached_property
    def data(self) -> Data:
        rng = create_rng("data", str(self))
        model, unit = self.structure.model, self.scale.unit
        x = rng.uniform(-np.sqrt(3), np.sqrt(3), (self.row_count, COLUMN_COUNT))
        noise = model.noise_scale * rng.standard_t(6, self.row_count)
        return Data(
            x=x,
            y=unit * (model.compute_signal(x) + noise) + self.scale.offset,
            mask=rng.random(self.row_count) < 0.8,
            element_weights=rng.uniform(0.2, 5, self.row_count),
            unit=unit,
            threshold=unit * rng.uniform(0.3, 0.7),
            strength=rng.uniform(0.1, 0.4),
        )

    def create_init(self) -> Params:
        return self.structure.model.create_init(self.scale)

    def create_problem(
        self, data: Data | None = None, weights: np.ndarray | None = None
    ) -> gf.Problem:
        """Build the problem, with the built-in model and loss unless the structure has its own."""
        data = self.data if data is None else data
        structure, arguments = self.structure, {}
        if structure.model is not LINEAR_MODEL:
            arguments |= {"model": structure.model.predict, "init": self.create_init()}
        if structure.loss is not compute_mean_square:
            arguments["loss"] = lambda p, y: structure.loss(p, y, data)
        if structure.penalty is not None:
            arguments["penalty"] = lambda params: structure.penalty(params, data)
        return gf.Problem(data.x, data.y, weights=weights, **arguments)


STRUCTURES = {
    f"{family}.{structure.name}": structure
    for family, structures in FAMILIES.items()
    for structure in structures
}
CASES = [Case(name, structure, scale) for name, structure in STRUCTURES.items() for scale in SCALES]


def select_cases(*prefixes: str) -> list[Case]:
    """Return the cases whose id starts with one of `prefixes`."""
    for prefix in prefixes:
        assert any(str(case).startswith(prefix) for case in CASES), f"no case matches {prefix=}"
    return [case for case in CASES if str(case).startswith(prefixes)]


def sample_scales(cases: Sequence[Case], stride: int) -> list[Case]:
    """Keep every `stride`-th case of each structure. Consecutive seeds cover all cases."""
    return [
        case
        for structure_index, (_, group) in enumerate(groupby(cases, lambda case: case.name))
        for case in list(group)[(SEED + structure_index) % stride :: stride]
    ]


def sample_structures(cases: Sequence[Case]) -> list[Case]:
    """Keep the cases of one structure per family. Consecutive seeds cover all structures."""
    names = {
        f"{family}.{members[SEED % len(members)].name}" for family, members in FAMILIES.items()
    }
    return [case for case in cases if case.name in names]
