defaults: [/agent: dqn, /env: gymnax/space_invaders]
env: {num_envs: 32}
policy:
  n_step: 5
  dueling: true
  updates_per_epoch: 2
  learning_starts: 5000
  target_period: 4000
  model_cfg: {hidden_sizes: [64, 64], layer_norm: true}
  optim_cfg: {anneal_lr: true}
  exploration_config: {final_epsilon: 0.01, epsilon_timesteps: 200_000}
train: {total_timesteps: 5_242_880, max_rollout_steps: 4, lr: 4e-3, eval_interval: 4000}
