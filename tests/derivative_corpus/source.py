"""Source-level operations: applying a slip and locating its forward lines."""

import inspect
from pathlib import Path


def apply_slip(derivative, slip):
    """Return a copy of the function `derivative`, compiled with `slip` applied to its source."""
    source = inspect.getsource(derivative)
    match_count = source.count(slip.old)
    if match_count != 1:
        raise ValueError(
            f"{slip.old!r} occurs {match_count} times in {derivative.__name__}, expected 1"
        )
    code = compile(source.replace(slip.old, slip.new), f"<{derivative.__name__}>", "exec")
    namespace = dict(derivative.__globals__)
    exec(code, namespace)
    return namespace[derivative.__name__]


def find_step_lines(forward, steps):
    """Return `(file base name, line number)` for each line of `forward` marked with `steps`."""
    source_lines, first_line = inspect.getsourcelines(forward)
    file_name = Path(inspect.getsourcefile(forward)).name
    locations = set()
    for step in steps.split():
        matches = {
            (file_name, line_number)
            for line_number, line in enumerate(source_lines, first_line)
            if line.partition("# step:")[2].strip() == step
        }
        if not matches:
            raise ValueError(f"{forward.__name__} has no line marked with step {step!r}")
        locations |= matches
    return frozenset(locations)
