backend: brax
task: inverted_pendulum
env_kwargs: {backend: positional}
