"""The findings and advice of `explain`. The corpus is in `test_run_corpus`."""

import jax
import numpy as np
import optax
import pytest

import gradfit as gf


def list_finding_kinds(explanation):
    return [finding.kind for finding in explanation.findings]


def test_ill_conditioned_finding_reports_eigenvalues_and_required_steps(line_problem):
    explanation = gf.explain(gf.fit(line_problem, gf.sgd(1e-4), steps=15))
    assert list_finding_kinds(explanation) == ["ill_conditioned"]
    for text in ("0.507, along intercept", "6568, along slope", "3.04e-4", "90,800 steps"):
        assert text in explanation.findings[0].message
    steps = 15 + explanation.steps_needed
    statuses = [gf.fit(line_problem, gf.sgd(1e-4), steps=n).status for n in (steps - 2, steps + 1)]
    assert statuses == ["stopped", "converged"]


@pytest.mark.parametrize(
    "optimizer",
    [
        gf.sgd(1e-6),
        optax.sgd(1e-7, 0.8, nesterov=True),
        optax.adam(1e-4),
        optax.chain(optax.clip(1.0), optax.adam(1e-4, b1=0.5)),
    ],
    ids=["sgd", "nesterov", "adam", "chain"],
)
def test_printed_code_is_equivalent_to_advice(optimizer):
    problem = gf.Problem(*gf.datasets.plane())
    explanation = gf.explain(gf.fit(problem, optimizer, steps=500))
    assert list_finding_kinds(explanation)[0] == "step_too_small"
    assert explanation.advice.keys() == {"optimizer", "steps"}
    namespace = {"gf": gf, "optax": optax, "problem": problem, "optimizer": optimizer}
    fit = eval(str(explanation).splitlines()[-1], namespace)
    assert fit.status == "converged"
    assert fit.loss == gf.fit(problem, **explanation.advice).loss


@pytest.mark.filterwarnings("ignore::gradfit.DivergenceWarning")
def test_divergence_finding_mentions_row_count_only_for_summed_loss(line_problem):
    sum_fit = gf.fit(line_problem.replace(loss=gf.losses.sse), gf.sgd(1e-4), steps=15)
    assert "n = 100" in gf.explain(sum_fit).findings[0].message
    mean_explanation = gf.explain(gf.fit(line_problem, gf.sgd(1e-3), steps=15))
    assert list_finding_kinds(mean_explanation)[0] == "diverged"
    assert "n = " not in str(mean_explanation)


def test_recorded_descent_has_findings_of_equivalent_fit(line_problem):
    iterates = [line_problem.init]
    for _ in range(10):
        gradient = jax.grad(line_problem.objective)(iterates[-1])
        iterates.append(gf.sgd_step(iterates[-1], gradient, 1e-4))
    explanation = gf.explain(gf.record(line_problem, iterates))
    assert list_finding_kinds(explanation) == ["ill_conditioned"]
    assert explanation.findings == gf.explain(gf.fit(line_problem, gf.sgd(1e-4), steps=10)).findings


def test_zero_initialized_network_has_zero_gradient_finding():
    x = np.linspace(-2, 2, 40)
    init = jax.tree.map(np.zeros_like, gf.models.mlp_init(x, x, 1))
    problem = gf.Problem(x, np.tanh(2 * x) + 0.1 * np.cos(9 * x), model=gf.models.mlp, init=init)
    explanation = gf.explain(gf.fit(problem, gf.sgd(0.1)))
    assert list_finding_kinds(explanation) == ["zero_gradient"]
    assert "params[0].weight" in explanation.findings[0].message


def test_weight_decay_is_named_and_advice_converges():
    problem = gf.Problem(*gf.datasets.stackloss())
    decay = optax.add_decayed_weights(0.1, mask={"slope": True, "intercept": False})
    explanation = gf.explain(gf.fit(problem, optax.chain(decay, optax.sgd(0.1)), standardize=True))
    assert "weight decay" in explanation.findings[0].message
    assert gf.fit(problem, **explanation.advice).status == "converged"


def test_separable_classes_have_no_optimum_finding_and_no_advice():
    problem = gf.Problem([1, 2, 3, 4], [0, 0, 1, 1], loss=gf.losses.logistic)
    explanation = gf.explain(gf.fit(problem, gf.sgd(0.5)))
    assert (list_finding_kinds(explanation), explanation.advice) == (["no_optimum"], None)


def test_oscillation_is_detected_in_downsampled_history():
    problem = gf.Problem(*gf.datasets.plane())
    learning_rate = 0.9999 * gf.curvature(problem).max_learning_rate
    fit = gf.fit(problem, gf.sgd(learning_rate), record_every=100)
    assert list_finding_kinds(gf.explain(fit))[0] == "oscillating"


def test_adam_advice_stays_near_optimum_for_last_fifth_of_steps():
    problem = gf.Problem(*gf.datasets.engel())
    advice = gf.explain(gf.fit(problem, optax.adam(0.1), steps=2000)).advice
    losses = gf.fit(problem, **advice).history.loss
    assert losses[-len(losses) // 5 :].max() - gf.solve(problem).loss < 1e-5 * losses[0]
