defaults: [/agent: pqn, /env: gymnax/breakout]
env: {num_envs: 128}
policy:
  update_epochs: 1
  model_cfg: {hidden_sizes: [64, 64]}
  exploration_config: {epsilon_timesteps: 200_000}
train: {total_timesteps: 1_638_400, lr: 6e-3, eval_interval: 100, save_interval: 400}
