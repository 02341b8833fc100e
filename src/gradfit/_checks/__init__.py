"""`check_gradient` and `check_loss`.

For a gradient, `functions` wraps what the user passed, and `sampling` evaluates both gradients at
the `points`. `finite_differences` tests autodiff itself, and `classification` names each mistake.
"""
