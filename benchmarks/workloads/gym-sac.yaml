title: SAC, MuJoCo's HalfCheetah
peers: [sbx]
other_peers: [sbx/one thread, sb3]
scanrl:
  defaults: [/agent: sac, /env: gymnasium/halfcheetah]
  policy:
    updates_per_epoch: 8
    learning_starts: 96
    model_cfg: {hidden_sizes: [256, 256], activation: relu}
  buffer: {capacity: 1000000}
  train: {total_timesteps: 640, max_rollout_steps: 8, batch_size: 256, eval_episodes: 1}
sbx: &peer
  algorithm: SAC
  num_envs: 1
  episodes: 1
  config:
    env: HalfCheetah-v5
    train_freq: 8
    gradient_steps: 8
    learning_starts: 96
    policy_kwargs: {net_arch: [256, 256]}
    buffer_size: 1000000
    batch_size: 256
sb3:
  <<: *peer
  kit: stable_baselines3
