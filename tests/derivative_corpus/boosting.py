"""Inputs and slips for the boosting objectives."""

from . import boosting_losses
from .schema import Model, Slip

ROW_COUNT = 24


def make_binary_inputs(sampler):
    targets = sampler.draw_labels(ROW_COUNT, 2).astype(float)
    return (2 * sampler.draw_weights(ROW_COUNT), targets), {}


def make_count_inputs(sampler):
    return (sampler.draw_weights(ROW_COUNT), sampler.rng.poisson(2, ROW_COUNT).astype(float)), {}


def make_positive_inputs(sampler):
    return (abs(3 * sampler.draw_weights(ROW_COUNT)), sampler.rng.gamma(2, 1.5, ROW_COUNT)), {}


def make_real_inputs(sampler):
    return (2 * sampler.draw_weights(ROW_COUNT), sampler.rng.normal(0, 2, ROW_COUNT)), {}


def make_model(name, make_inputs, *slips):
    """Return the `Model` for the three functions of the objective `name` in `boosting_losses`."""
    return Model(
        name=f"{name}_objective",
        family="boosting",
        jax_forward=getattr(boosting_losses, f"compute_{name}_loss_jax"),
        numpy_forward=getattr(boosting_losses, f"compute_{name}_loss_numpy"),
        derivative=getattr(boosting_losses, f"differentiate_{name}"),
        make_inputs=make_inputs,
        slips=slips,
    )


MODELS = (
    make_model(
        "logistic",
        make_binary_inputs,
        Slip("negative gradient returned", "positive negative", "p - y", "y - p"),
        Slip("class weight missing from the hessian", "positive", "weights * p", "p"),
        Slip("raw scores treated as probabilities", "sigmoid", "1 / (1 + xp.exp(-z))", "z"),
        Slip("hessian evaluated at the raw score", "sigmoid", "p * (1 - p)", "z * (1 - z)"),
        Slip("class weight applied to both classes", "positive negative", " * y + 1 - y", ""),
    ),
    make_model(
        "poisson",
        make_count_inputs,
        Slip("log link missing from the gradient", "rate", "rate - y", "z - y"),
        Slip("hessian evaluated at the target", "rate", "hessian = rate", "hessian = y"),
        Slip("gradient taken with respect to the rate", "rate", "rate - y", "1 - y / rate"),
        Slip("wrong sign of the linear term", "linear total", "rate - y", "rate + y"),
    ),
    make_model(
        "gamma",
        make_positive_inputs,
        Slip("wrong sign of the hessian", "ratio", "hessian = ratio", "hessian = -ratio"),
        Slip("missing derivative of the log term", "log total", "1 - ratio", "-ratio"),
        Slip("wrong sign in the exponent", "mean ratio", "exp(-z)", "exp(z)"),
        Slip(
            "expected hessian in place of the observed one",
            "mean ratio",
            "hessian = ratio",
            "hessian = xp.ones_like(z)",
        ),
    ),
    make_model(
        "tweedie",
        make_count_inputs,
        Slip("missing inner derivative in the hessian", "second", "(2 - POWER) * second", "second"),
        Slip("wrong sign of a hessian term", "first", "(1 - POWER) * first", "(POWER - 1) * first"),
        Slip(
            "denominator not cancelled in the gradient",
            "second",
            "first + second",
            "first + second / (2 - POWER)",
        ),
        Slip("missing target factor", "first", "-y * xp", "-xp"),
    ),
    make_model(
        "pseudo_huber",
        make_real_inputs,
        Slip("wrong exponent in the hessian", "root", "-1.5", "-0.5"),
        Slip("missing square root in the gradient", "root", "xp.sqrt(scale)", "scale"),
        Slip("delta omitted from the scale", "scale", "residual / DELTA", "residual"),
        Slip("reversed sign of the residual", "residual", "z - y", "y - z"),
    ),
    make_model(
        "huber",
        make_real_inputs,
        Slip("missing delta in the linear branch", "linear", "DELTA * xp", "xp"),
        Slip("missing sign in the linear branch", "magnitude linear", " * xp.sign(residual)", ""),
        Slip(
            "branch condition without the absolute value",
            "magnitude branch",
            "xp.abs(residual)",
            "residual",
        ),
        Slip(
            "unit hessian in the linear branch",
            "linear branch",
            "is_quadratic.astype(z.dtype)",
            "xp.ones_like(z)",
        ),
        Slip(
            "doubled gradient in the quadratic branch",
            "quadratic",
            ", residual,",
            ", 2 * residual,",
        ),
    ),
    make_model(
        "squared_log",
        make_positive_inputs,
        Slip("missing derivative of log1p", "log", "error / (1 + z)", "error"),
        Slip("Gauss-Newton term only in the hessian", "log", "(1 - error)", "1"),
        Slip("wrong sign in the hessian's quotient rule", "log", "1 - error", "1 + error"),
        Slip(
            "derivative of log1p evaluated at the target",
            "log",
            "error / (1 + z)",
            "error / (1 + y)",
        ),
    ),
    make_model(
        "focal",
        make_binary_inputs,
        Slip(
            "modulating factor constant in the gradient",
            "modulation product",
            "q**FOCUS * inner",
            "q**FOCUS * -q",
        ),
        Slip("missing label sign in the gradient", "margin", "sign * q", "q"),
        Slip(
            "missing product-rule term in the hessian",
            "modulation product",
            " - FOCUS * p * inner",
            "",
        ),
        Slip(
            "label sign not squared in the hessian", "margin", "hessian = q", "hessian = sign * q"
        ),
    ),
    make_model(
        "asymmetric",
        make_real_inputs,
        Slip("swapped branches", "branch", "residual > 0", "residual < 0"),
        Slip("missing inner sign of the residual", "residual", "-2 *", "2 *"),
        Slip("missing factor 2 in the hessian", "square", ", 2 * weights", ", weights"),
    ),
    make_model(
        "log_cosh",
        make_real_inputs,
        Slip("missing square in the hessian", "cosh log", " ** 2", ""),
        Slip("missing derivative of the logarithm", "log", "xp.tanh", "xp.sinh"),
    ),
)
