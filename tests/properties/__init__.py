"""Seeded property tests of the public API on generated losses, penalties, models and matrices.

`generators` builds the cases, `reference_solvers` computes their optima in NumPy and SciPy, and
`evaluation` evaluates their functions without gradfit. The environment variable
`GRADFIT_TEST_SEED` (default 0) selects the data, the constants and the perturbations.
"""
