defaults: [/agent: iqn, /env: gymnax/cartpole]
env: {num_envs: 4}
policy:
  n_step: 20
  dueling: true
  updates_per_epoch: 8
  target_period: 256
  model_cfg: {hidden_sizes: [64, 64]}
  optim_cfg: {anneal_lr: true}
  exploration_config: {final_epsilon: 0.1, epsilon_timesteps: 10_000}
train: {total_timesteps: 100_000, lr: 3e-3, eval_interval: 100}
