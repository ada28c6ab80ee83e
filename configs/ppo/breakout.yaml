defaults: [/agent: ppo, /env: gymnax/breakout]
env: {num_envs: 64}
policy:
  entropy_coeff: 0.15 # with less, it settles on a rally that scores 7
  update_epochs: 1
  normalize_reward: true
  model_cfg: {activation: relu}
train:
  total_timesteps: 4_096_000
  max_rollout_steps: 32
  batch_size: 256
  lr: 1e-2
  eval_interval: 256
  save_interval: 1280
