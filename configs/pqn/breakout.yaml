defaults: [/agent: pqn, /env: gymnax/breakout]
env: {num_envs: 128}
policy:
  update_epochs: 1
  model_cfg: {hidden_sizes: [64, 64]}
  exploration_config: {epsilon_timesteps: 500_000}
train: {total_timesteps: 5_242_880, lr: 6e-3, eval_interval: 128, save_interval: 640}
