defaults: [/agent: iqn, /env: gymnax/mountaincar]
env: {num_envs: 4}
policy:
  n_step: 5
  dueling: true
  updates_per_epoch: 16
  target_period: 256
  model_cfg: {hidden_sizes: [128], num_cosines: 16}
  optim_cfg: {anneal_lr: true, max_grad_norm: null}
  exploration_config: {final_epsilon: 0.01, epsilon_timesteps: 24_000}
buffer: {capacity: 20_000}
train: {total_timesteps: 120_000, lr: 4e-3, eval_interval: 100}
