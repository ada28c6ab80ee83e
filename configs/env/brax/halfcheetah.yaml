backend: brax
task: halfcheetah
env_kwargs: {backend: positional}
