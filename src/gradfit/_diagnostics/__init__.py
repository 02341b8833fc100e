"""`compare`, `sweep`, `curvature` and `explain`.

For `explain`, `run_diagnostics` measures a run against the optimum, and `restarts` looks for lower
minima. `findings` and `convergence_rate` name the causes. `advice` searches for a run that
converges, built from `optimizer_factories`.
"""
