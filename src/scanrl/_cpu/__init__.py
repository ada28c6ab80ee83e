"""Tuning for CPUs. None of it changes a result beyond rounding, or applies elsewhere."""
