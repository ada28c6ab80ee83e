backend: gymnasium
task: HalfCheetah-v5
