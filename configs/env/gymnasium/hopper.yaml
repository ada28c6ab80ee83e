backend: gymnasium
task: Hopper-v5
