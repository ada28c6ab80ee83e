# Munchausen targets are off: within a million steps they cost 40% on Breakout and Freeway.
defaults: [/agent: iqn, /env: gymnax/breakout]
env: {num_envs: 32}
policy:
  n_step: 3
  dueling: true
  updates_per_epoch: 2
  learning_starts: 5000
  target_period: 2000
  model_cfg: {hidden_sizes: [128], head_sizes: [64], num_cosines: 16, layer_norm: true}
  optim_cfg: {anneal_lr: true}
  exploration_config: {final_epsilon: 0.01, epsilon_timesteps: 100_000}
train: {total_timesteps: 1_000_000, max_rollout_steps: 4, lr: 2.5e-3, eval_interval: 2000}
