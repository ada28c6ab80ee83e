mflop_per_step: 0.26
scanrl:
  defaults: [/agent: ppo, /env: gymnasium/lunarlander]
  env: {num_envs: 16}
  policy:
    update_epochs: 4
    entropy_coeff: 0
    model_cfg: {hidden_sizes: [64, 64], activation: tanh}
    optim_cfg: {anneal_lr: false}
  train: {total_timesteps: 32768, max_rollout_steps: 1024, batch_size: 64, eval_episodes: 10}
sbx: &peer
  also: [one thread]
  algorithm: PPO
  steps: 32768
  num_envs: 16
  config:
    env: LunarLander-v3
    n_steps: 1024
    batch_size: 64
    n_epochs: 4
    policy_kwargs: {net_arch: [64, 64]}
sb3:
  <<: *peer
  kit: stable_baselines3
