"""Colors shared by the plots."""

import gradfit as gf
from tests.helpers import get_labeled_artists


def test_each_optimizer_has_one_distinct_color_in_every_plot(comparison_with_divergence):
    comparison = comparison_with_divergence
    axes = [
        plot(comparison)
        for plot in (gf.plot.fit, gf.plot.convergence, gf.plot.params, gf.plot.landscape)
    ]
    single_fit_line = get_labeled_artists(gf.plot.landscape(comparison.fits["adam"]))["descent"]
    colors = {get_labeled_artists(ax)["adam"].get_color() for ax in axes}
    assert colors == {single_fit_line.get_color()}
    assert len({line.get_color() for line in axes[0].lines}) == 4
