defaults: [/agent: ppo, /env: gymnax/acrobot]
env: {num_envs: 8}
policy:
  gamma: 0.985
  gae_lambda: 0.93
  entropy_coeff: 0
  update_epochs: 2
  normalize_obs: true
  normalize_reward: true
  model_cfg: {hidden_sizes: [32]}
  optim_cfg: {b1: 0.7}
train: {total_timesteps: 40_960, max_rollout_steps: 64, batch_size: 256, lr: 1.6e-2, eval_interval: 20}
