defaults: [/agent: ppo, /env: gymnax/freeway]
env: {num_envs: 64}
policy:
  gae_lambda: 0.8
  entropy_coeff: 0.03
  update_epochs: 1
  normalize_reward: true
  model_cfg: {activation: relu}
train:
  total_timesteps: 10_000_000
  max_rollout_steps: 32
  batch_size: 256
  lr: 3e-3
  eval_interval: 256
  save_interval: 1280
