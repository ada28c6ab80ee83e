# Aims at the 11.9% of the highest return that Craftax's PPO baseline reaches in 1B steps, with its
# settings. Compare episode_return: the baseline samples its actions.
defaults: [/agent: ppo, /env: craftax/full]
env: {num_envs: 1024}
policy:
  gae_lambda: 0.8
  model_cfg: {hidden_sizes: [512, 512, 512]}
  optim_cfg: {max_grad_norm: 1}
train:
  total_timesteps: 1_000_000_000
  max_rollout_steps: 64
  batch_size: 8192
  lr: 2e-4
  eval_interval: 1000
  save_interval: 1000
