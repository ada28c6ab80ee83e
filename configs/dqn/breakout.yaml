defaults: [/agent: dqn, /env: gymnax/breakout]
env: {num_envs: 32}
policy:
  n_step: 3
  dueling: true
  updates_per_epoch: 1
  learning_starts: 5000
  target_period: 2000
  model_cfg: {hidden_sizes: [128, 64], layer_norm: true}
  optim_cfg: {anneal_lr: true}
  exploration_config: {final_epsilon: 0.03, epsilon_timesteps: 200_000}
train: {total_timesteps: 5_242_880, max_rollout_steps: 4, batch_size: 256, lr: 2.5e-3, eval_interval: 4000}
