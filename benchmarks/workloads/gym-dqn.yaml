title: DQN, LunarLander
peers: [sbx]
other_peers: [sbx/one thread, sb3]
scanrl:
  defaults: [/agent: dqn, /env: gymnasium/lunarlander]
  policy:
    updates_per_epoch: 4
    learning_starts: 128
    target_period: 250
    huber: true
    model_cfg: {hidden_sizes: [256, 256], activation: relu}
    exploration_config: {final_epsilon: 0.1, epsilon_timesteps: 12000}
  buffer: {capacity: 50000}
  train: {total_timesteps: 2400, max_rollout_steps: 4, batch_size: 128, lr: 0.00063, eval_episodes: 2}
sbx: &peer
  algorithm: DQN
  num_envs: 1
  episodes: 2
  config:
    env: LunarLander-v3
    train_freq: 4
    gradient_steps: 4
    learning_starts: 128
    target_update_interval: 250
    exploration_final_eps: 0.1
    exploration_fraction: 5
    policy_kwargs: {net_arch: [256, 256]}
    buffer_size: 50000
    batch_size: 128
    learning_rate: 0.00063
sb3:
  <<: *peer
  kit: stable_baselines3
