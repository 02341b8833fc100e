"""Validate what users pass: arrays, data frames, scalar arguments and their functions' outputs."""
