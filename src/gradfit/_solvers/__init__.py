"""`solve` and `normal_equation`, their solvers, and the convergence check.

`structure` turns what is proved about the jaxprs into facts about a problem. `solve` has the table
of solvers, which are defined in `least_squares`, `linear` and `general`. Each numerical algorithm
has a file of its own. `convergence` decides every status, from the user's own objective. `restarts`
decides whether to try other starts, which `start_search` proposes and `multistart` descends from.
"""
