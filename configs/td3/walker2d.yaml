defaults: [/agent: td3, /env: brax/walker2d]
env: {num_envs: 16}
policy:
  normalize_obs: true
  learning_starts: 4000
  n_step: 3
  exploration_noise: 0.3
  updates_per_epoch: 16
  model_cfg: {hidden_sizes: [128, 128], layer_norm: true}
  optim_cfg: {anneal_lr: true}
train: {total_timesteps: 60_000, max_rollout_steps: 4, batch_size: 128, lr: 1e-3, save_interval: 1000}
