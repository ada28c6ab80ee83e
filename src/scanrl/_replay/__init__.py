"""Replay buffers and samplers."""
