"""`fit` and `record`: run the loop of `gradfit.core`, and keep its history.

`run` assembles a run from `objectives` (with `standardization` and `compression`), `minibatches`,
the compiled `driver` and the `history`. `status` and `divergence` classify how it ended.
"""
