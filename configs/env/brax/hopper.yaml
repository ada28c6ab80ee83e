backend: brax
task: hopper
env_kwargs: {backend: positional}
