defaults: [/agent: ppo]
env:
  backend: gymnax
  task: knapsack.py:Knapsack  # looked for beside this file
  num_envs: 32
  env_kwargs: {items: 8}
  init_params: {capacity: 1.5}
train: {total_timesteps: 200_000, max_rollout_steps: 16, lr: 1e-3, eval_interval: 50, eval_episodes: 256}
