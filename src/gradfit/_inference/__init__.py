"""Standard errors, influence, penalty paths and cross-validation.

`summary` linearises a fit, chooses an estimate from `covariance` or `bootstrap`, and returns it in
the `Summary` of `estimates`.
"""
