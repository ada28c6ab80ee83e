"""Environments that Python steps, behind the same `Env` as those written in JAX.

`copies` is the traced side. It calls `stable`, which finds the live environments that a state
stands for. `group` steps them, here or in `workers`. `rows` is what passes between them.
"""
