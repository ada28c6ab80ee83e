defaults: [/agent: ppo, /env: gymnax/asterix]
env: {num_envs: 64}
policy:
  update_epochs: 1
  normalize_reward: true
  model_cfg: {activation: relu, encoder: cnn, hidden_sizes: [32]}
train:
  total_timesteps: 1_536_000
  max_rollout_steps: 32
  batch_size: 256
  lr: 3e-3
  eval_interval: 125
  save_interval: 1280
