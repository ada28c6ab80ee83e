defaults: [/agent: dqn, /env: gymnasium/lunarlander]
env: {num_envs: 4}
policy:
  n_step: 5
  dueling: true
  double_q: true
  updates_per_epoch: 16
  target_period: 250
  model_cfg: {hidden_sizes: [128, 128]}
  optim_cfg: {anneal_lr: true, max_grad_norm: null}
  exploration_config: {final_epsilon: 0.05, epsilon_timesteps: 12_000}
train: {total_timesteps: 100_000, batch_size: 128, lr: 1.5e-3, eval_episodes: 10}
