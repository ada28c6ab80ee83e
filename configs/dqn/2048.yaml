defaults: [/agent: dqn, /env: pgx/2048]
env: {num_envs: 32}
policy:
  n_step: 3
  gamma: 0.95
  double_q: true
  dueling: true
  huber: true
  target_period: 2000
  model_cfg: {hidden_sizes: [128, 128]}
  optim_cfg: {anneal_lr: true}
  exploration_config: {final_epsilon: 0.01, epsilon_timesteps: 20_000}
train: {total_timesteps: 200_000, max_rollout_steps: 4, batch_size: 64, lr: 1e-3}
