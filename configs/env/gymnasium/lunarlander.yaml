backend: gymnasium
task: LunarLander-v3
