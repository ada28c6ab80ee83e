# FlashSAC's published sizes for a simulator on a GPU. Aims at the 974 of Brax's SAC on WalkerWalk
# (REPPO's result files).
defaults: [/agent: flashsac, /env: playground/walker]
env: {num_envs: 1024}
policy:
  learning_starts: 100_000
  updates_per_epoch: 16
  model_cfg: {critic_hidden_sizes: [256, 256]}
buffer: {capacity: 10_000_000}
train:
  total_timesteps: 50_000_000
  batch_size: 2048
  eval_interval: 500
  eval_episodes: 128
  save_interval: 2000
