# Aims at the 5,800 that Brax's PPO reaches in 50M steps, with its batch sizes and twice its rate.
defaults: [/agent: ppo, /env: brax/ant]
env: {num_envs: 4096}
policy:
  gamma: 0.97
  clip_eps: 0.3
  entropy_coeff: 0
  normalize_obs: true
  normalize_reward: true
  model_cfg: {hidden_sizes: [256, 256, 256], activation: swish}
train:
  total_timesteps: 33_000_000
  max_rollout_steps: 80
  batch_size: 10_240
  lr: 6e-4
  eval_interval: 25
  eval_episodes: 128
  save_interval: 100
