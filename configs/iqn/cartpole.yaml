defaults: [/agent: iqn, /env: gymnax/cartpole]
env: {num_envs: 4}
policy:
  gamma: 0.997
  n_step: 20
  dueling: true
  updates_per_epoch: 16
  target_period: 256
  model_cfg: {hidden_sizes: [64], num_cosines: 16}
  optim_cfg: {anneal_lr: true}
  exploration_config: {final_epsilon: 0.1, epsilon_timesteps: 10_000}
train: {total_timesteps: 50_000, lr: 4e-3, eval_interval: 100}
