backend: brax
task: ant
env_kwargs: {backend: positional}
