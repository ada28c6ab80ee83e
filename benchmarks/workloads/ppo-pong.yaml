title: PPO, Pong
peers: [sb3]
scanrl:
  defaults: [/ppo/pong]
  policy: {optim_cfg: {anneal_lr: false}}
  train: {total_timesteps: 4096, eval_episodes: 1}
sb3:
  kit: stable_baselines3
  algorithm: PPO
  atari: true
  num_envs: 8
  episodes: 1
  config:
    env: ALE/Pong-v5
    n_steps: 128
    batch_size: 256
    n_epochs: 3
    clip_range: 0.1
    ent_coef: 0.01
    learning_rate: 0.00025
