defaults: [/agent: dqn, /env: craftax/classic]
env: {num_envs: 32}
buffer: {capacity: 40_000}
policy:
  n_step: 3
  gamma: 0.9
  double_q: true
  dueling: true
  updates_per_epoch: 8
  target_period: 2000
  model_cfg: {hidden_sizes: [64, 64]}
  optim_cfg: {anneal_lr: true}
  exploration_config: {epsilon_timesteps: 40_000}
train: {total_timesteps: 204_800, max_rollout_steps: 4, batch_size: 64, lr: 1e-3, eval_interval: 400, eval_episodes: 32}
