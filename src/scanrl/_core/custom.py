"""`scanrl.Task`: what a user writes to adapt any other JAX environment."""


class Task:
    """One environment, written in JAX."""
