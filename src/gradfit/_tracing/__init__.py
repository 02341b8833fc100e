"""Trace users' functions, and prove their structure from the jaxprs.

`traced_function` records and caches a trace, and `inlining` flattens it. Three abstract
interpretations of that jaxpr prove properties: `analysis` (degree, branches and separability),
`row_analysis` (the row axis, and sum or mean) and `convexity`. `primitives` has the rules that they
share. `forms` then reads the coefficients of a proved form.

Evaluating a function never certifies a property. `loss_faults` and `nonfinite` evaluate one only
to find a counterexample.
"""
