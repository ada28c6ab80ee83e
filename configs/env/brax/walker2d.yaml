backend: brax
task: walker2d
env_kwargs: {backend: positional}
