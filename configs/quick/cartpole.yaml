defaults: [/agent: ppo, /env: gymnax/cartpole]
env: {num_envs: 8}
policy:
  gamma: 0.993
  gae_lambda: 0.99
  clip_eps: 0.25
  entropy_coeff: 0
  update_epochs: 3
  normalize_obs: true
  normalize_reward: true
  model_cfg: {hidden_sizes: [32]}
train: {total_timesteps: 81_920, batch_size: 256, lr: 8.5e-3, eval_interval: 20}
