title: DQN, Pong
peers: [sb3]
scanrl:
  defaults: [/dqn/pong]
  policy: {learning_starts: 128}
  buffer: {capacity: 10000}
  train: {total_timesteps: 960, eval_episodes: 1}
sb3:
  kit: stable_baselines3
  algorithm: DQN
  atari: true
  num_envs: 4
  episodes: 1
  config:
    env: ALE/Pong-v5
    train_freq: 4
    gradient_steps: 4
    learning_starts: 128
    target_update_interval: 1000
    exploration_final_eps: 0.01
    exploration_fraction: 1000
    buffer_size: 10000
    batch_size: 32
    learning_rate: 0.0001
