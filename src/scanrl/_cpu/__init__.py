"""Tuning for CPUs. None of it applies elsewhere."""
