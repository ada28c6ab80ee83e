defaults: [/agent: dqn, /env: gymnasium/lunarlander]
env: {num_envs: 4}
policy:
  n_step: 2
  dueling: true
  double_q: true
  huber: true
  updates_per_epoch: 32
  target_period: 250
  model_cfg: {hidden_sizes: [64, 64], layer_norm: true}
  optim_cfg: {anneal_lr: true, max_grad_norm: null}
  exploration_config: {final_epsilon: 0.05, epsilon_timesteps: 12_000}
buffer: {capacity: 50_000}
train: {total_timesteps: 100_000, batch_size: 128, lr: 3e-3, eval_episodes: 10}
