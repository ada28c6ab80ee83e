# FlashSAC's published sizes. Aims at its 9,815 after 100k steps, on HalfCheetah-v4.
defaults: [/agent: flashsac, /env: gymnasium/halfcheetah]
policy:
  learning_starts: 10_000
  model_cfg: {critic_hidden_sizes: [256, 256]}
train: {total_timesteps: 100_000, batch_size: 512, eval_interval: 625, eval_episodes: 10}
