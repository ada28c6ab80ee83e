defaults: [/agent: ppo, /env: craftax/classic]
env: {num_envs: 32}
policy:
  gamma: 0.95
  gae_lambda: 0.8
  update_epochs: 2
  model_cfg: {activation: relu}
train: {total_timesteps: 204_800, max_rollout_steps: 32, batch_size: 256, lr: 2e-3, eval_interval: 100, eval_episodes: 32, save_interval: 200}
