defaults: [/agent: ppo, /env: gymnax/space_invaders]
env: {num_envs: 64}
policy:
  entropy_coeff: 0.003
  update_epochs: 1
  normalize_reward: true
  model_cfg: {activation: relu}
train:
  total_timesteps: 5_242_880
  max_rollout_steps: 32
  batch_size: 256
  lr: 6e-3
  eval_interval: 256
  save_interval: 1280
