defaults: [/agent: sac, /env: playground/cartpole_swingup]
env: {num_envs: 32}
policy:
  gamma: 0.995
  n_step: 5
  tau: 0.02
  entropy_coeff: 0.2
  learning_starts: 10_000
  normalize_obs: true
  model_cfg: {hidden_sizes: [64, 64], layer_norm: true}
  optim_cfg: {anneal_lr: true}
train: {total_timesteps: 1_000_000, batch_size: 128, lr: 2e-3, eval_interval: 500, save_interval: 1000}
