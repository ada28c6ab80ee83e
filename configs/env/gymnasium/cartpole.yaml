backend: gymnasium
task: CartPole-v1
