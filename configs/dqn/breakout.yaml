defaults: [/agent: dqn, /env: gymnax/breakout]
env: {num_envs: 32}
policy:
  n_step: 3
  double_q: true
  learning_starts: 5000
  target_period: 4000
  model_cfg: {encoder: cnn, hidden_sizes: [128]}
  optim_cfg: {anneal_lr: true}
  exploration_config: {final_epsilon: 0.01, epsilon_timesteps: 50_000}
train: {total_timesteps: 250_000, max_rollout_steps: 4}
