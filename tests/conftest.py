import collections

import jax
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

import gradfit as gf

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
matplotlib.use("agg")


def pytest_addoption(parser):
    parser.addoption(
        "--full", action="store_true", help="also run slow tests, and every sampled case"
    )


def pytest_collection_modifyitems(config, items):
    """Without --full, deselect each slow test and all but every nth case of a sampled one."""
    counts, selected, deselected = collections.Counter(), [], []
    for item in items:
        function = item.nodeid.partition("[")[0]
        sampled = item.get_closest_marker("sampled")
        is_omitted = item.get_closest_marker("slow") or (
            sampled and counts[function] % sampled.args[0]
        )
        (deselected if is_omitted and not config.option.full else selected).append(item)
        counts[function] += 1
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


@pytest.fixture(autouse=True, scope="session")
def _limit_blas_threads():
    """Each worker has a core, and BLAS's idle threads would spin on the others'."""
    with threadpool_limits(1, "blas"):
        yield


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture
def line_problem():
    """Least squares on `datasets.line()`: 100 rows of one uncentered feature."""
    return gf.Problem(*gf.datasets.line())


@pytest.fixture
def rng():
    return np.random.RandomState(7)


@pytest.fixture
def regression_data(rng):
    """`(x, y)`: 200 rows of three features on different scales, and a noisy linear target."""
    x = rng.randn(200, 3) * [1, 3, 0.5] + [0, 2, -1]
    return x, x @ [1.5, -2, 0.7] + 4 + rng.randn(200)


@pytest.fixture
def compilation_events():
    """A list that receives one entry for each XLA compilation during the test."""
    events = []

    def record_event(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)
