defaults: [/agent: ppo]
env:
  backend: custom
  task: lander.py:Lander
  num_envs: 16
train:
  total_timesteps: 200_000
  max_rollout_steps: 64
  batch_size: 256
  lr: 1e-3
