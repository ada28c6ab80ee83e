backend: gymnax
task: Pendulum-v1
