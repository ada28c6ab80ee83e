defaults: [/agent: dqn, /env: gymnax/cartpole]
env: {num_envs: 4}
policy:
  n_step: 5
  double_q: true
  updates_per_epoch: 16
  target_period: 256
  optim_cfg: {anneal_lr: true}
  exploration_config: {epsilon_timesteps: 10_000}
train: {total_timesteps: 50_000, lr: 2e-3, eval_interval: 50}
