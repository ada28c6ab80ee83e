defaults: [/agent: ppo, /env: craftax/classic]
env: {num_envs: 32, env_kwargs: {map_size: [32, 32]}} # a quarter of the usual world, for speed
policy:
  gamma: 0.9
  gae_lambda: 0.8
  entropy_coeff: 0
  update_epochs: 2
  model_cfg: {activation: relu}
train: {total_timesteps: 512_000, max_rollout_steps: 32, batch_size: 256, lr: 3e-3, eval_interval: 125, eval_episodes: 32, save_interval: 250}
