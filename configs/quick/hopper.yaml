defaults: [/agent: ppo, /env: brax/hopper]
env: {num_envs: 64}
cluster: {train_worker_num: auto}
policy:
  entropy_coeff: 0
  update_epochs: 8
  normalize_obs: true
  normalize_reward: true
  model_cfg: {activation: swish, initial_log_std: -1}
train: {total_timesteps: 1_638_400, max_rollout_steps: 32, batch_size: 256, lr: 1e-3, eval_interval: 200, save_interval: 200}
