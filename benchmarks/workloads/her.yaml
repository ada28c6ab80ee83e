# Stable-Baselines3 flips bits in its own BitFlippingEnv, whose goal is always all ones.
title: DQN with hindsight, 20 bits
peers: [sb3]
other_peers: [sb3/one thread]
scanrl:
  defaults: [/agent: dqn]
  env: {backend: custom, task: "examples/bit_flip.py:BitFlip", env_kwargs: {bits: 20}, num_envs: 16}
  policy:
    type: examples/her_dqn.py
    gamma: 0.98
    updates_per_epoch: 8
    learning_starts: 640
    target_period: 500
    huber: true
    model_cfg: {hidden_sizes: [256], activation: relu}
    exploration_config: {final_epsilon: 0.1, epsilon_timesteps: 16000}
  buffer: {capacity: 100000}
  train: {total_timesteps: 32000, max_rollout_steps: 4, batch_size: 128, lr: 0.001}
sb3:
  kit: stable_baselines3
  algorithm: DQN
  num_envs: 16
  hindsight_bits: 20
  config:
    env: BitFlippingEnv
    gamma: 0.98
    train_freq: 4
    gradient_steps: 8
    learning_starts: 640
    target_update_interval: 500
    exploration_final_eps: 0.1
    exploration_fraction: 0.5
    policy_kwargs: {net_arch: [256]}
    buffer_size: 100000
    batch_size: 128
    learning_rate: 0.001
