"""Seeded inputs for each initialisation."""

import zlib

import numpy as np

WEIGHT_SCALES = {"generic": 0.6, "zero": 0.0, "small": 1e-4, "unscaled": 1e-3}


class Sampler:
    """Draws inputs for `initialization`, a key of `WEIGHT_SCALES`, seeded by `case_name`."""

    def __init__(self, case_name, initialization):
        self.rng = np.random.default_rng(zlib.crc32(case_name.encode()))
        self.initialization = initialization

    def draw_weights(self, *shape):
        if self.initialization == "zero":
            return np.zeros(shape)
        return np.asarray(WEIGHT_SCALES[self.initialization] * self.rng.normal(size=shape))

    def draw_features(self, row_count, column_count):
        features = self.rng.normal(size=(row_count, column_count))
        if self.initialization == "unscaled":
            return (features + 2) * np.geomspace(0.1, 500, column_count)
        return features

    def draw_labels(self, row_count, class_count):
        """Return integer labels that include every class."""
        return self.rng.permutation(np.arange(row_count) % class_count)
