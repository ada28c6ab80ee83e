defaults: [/agent: ppo, /env: gymnasium/lunarlander]
env: {num_envs: 16}
policy:
  gamma: 0.995
  gae_lambda: 0.97
  update_epochs: 10
  normalize_obs: true
  normalize_reward: true
train: {total_timesteps: 245_760, batch_size: 256, lr: 3e-3, eval_interval: 30}
