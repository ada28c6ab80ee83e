mflop_per_step: 0.24
scanrl:
  defaults: [/agent: ppo, /env: gymnasium/cartpole]
  env: {num_envs: 4}
  policy:
    update_epochs: 4
    entropy_coeff: 0
    model_cfg: {hidden_sizes: [64, 64], activation: tanh}
    optim_cfg: {anneal_lr: false}
  train: {total_timesteps: 61440, max_rollout_steps: 128, batch_size: 128, eval_episodes: 10}
sbx: &peer
  also: [one thread]
  algorithm: PPO
  steps: 61440
  num_envs: 4
  config:
    env: CartPole-v1
    n_steps: 128
    batch_size: 128
    n_epochs: 4
    policy_kwargs: {net_arch: [64, 64]}
sb3:
  <<: *peer
  kit: stable_baselines3
