"""Linear algebra on a design matrix, in one or two passes over blocks of its rows.

`gram` factorises the normal equations, `qr` takes over where those would lose digits, and `svd`
serves a wide ridge. `refinement` recovers the last digits, and `least_squares` combines them all.
`device_passes` makes the passes over resident rows.
"""
