defaults: [/agent: iqn, /env: gymnax/acrobot]
env: {num_envs: 4}
policy:
  n_step: 2
  dueling: true
  updates_per_epoch: 24
  target_period: 256
  model_cfg: {hidden_sizes: [128], num_cosines: 16}
  optim_cfg: {anneal_lr: true, max_grad_norm: null}
  exploration_config: {final_epsilon: 0.05, epsilon_timesteps: 12_000}
train: {total_timesteps: 100_000, lr: 4e-3, eval_interval: 100}
