backend: gymnasium
task: Walker2d-v5
