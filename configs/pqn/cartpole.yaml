defaults: [/agent: pqn, /env: gymnax/cartpole]
env: {num_envs: 16}
policy:
  q_lambda: 0.95
  update_epochs: 4
  model_cfg: {hidden_sizes: [64, 64]}
  exploration_config: {epsilon_timesteps: 100_000}
train: {total_timesteps: 500_000, lr: 2e-3, eval_interval: 100, save_interval: 1000}
