defaults: [/agent: ppo, /env: gymnax/asterix]
env: {num_envs: 64}
policy:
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
