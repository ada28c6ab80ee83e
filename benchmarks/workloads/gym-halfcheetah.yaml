mflop_per_step: 0.68
scanrl:
  defaults: [/agent: ppo, /env: gymnasium/halfcheetah]
  env: {num_envs: 1}
  policy:
    update_epochs: 10
    entropy_coeff: 0
    model_cfg: {hidden_sizes: [64, 64], activation: tanh}
    optim_cfg: {anneal_lr: false}
  train: {total_timesteps: 12288, max_rollout_steps: 2048, batch_size: 64, eval_episodes: 1}
sbx: &peer
  also: [one thread]
  algorithm: PPO
  steps: 12288
  num_envs: 1
  episodes: 1
  config:
    env: HalfCheetah-v5
    n_steps: 2048
    batch_size: 64
    n_epochs: 10
    policy_kwargs: {net_arch: [64, 64]}
sb3:
  <<: *peer
  kit: stable_baselines3
