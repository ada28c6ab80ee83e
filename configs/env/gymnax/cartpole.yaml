backend: gymnax
task: CartPole-v1
