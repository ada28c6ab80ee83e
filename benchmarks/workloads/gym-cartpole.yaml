title: PPO, Gymnasium's CartPole
peers: [sbx]
other_peers: [sbx/one thread, sb3, sb3/one thread]
scanrl:
  defaults: [/agent: ppo, /env: gymnasium/cartpole]
  env: {num_envs: 4}
  policy:
    update_epochs: 4
    entropy_coeff: 0
    model_cfg: {hidden_sizes: [64, 64], activation: tanh}
    optim_cfg: {anneal_lr: false}
  train: {total_timesteps: 24576, max_rollout_steps: 128, batch_size: 128, eval_episodes: 10}
sbx: &peer
  algorithm: PPO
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
variants:
  gym-lunarlander:
    title: PPO, LunarLander
    peers: [sbx/one thread]
    other_peers: [sbx, sb3]
    scanrl:
      defaults: [/agent: ppo, /env: gymnasium/lunarlander]
      env: {num_envs: 16}
      train: {batch_size: 64}
    sbx: &lander {num_envs: 16, config: {env: LunarLander-v3, batch_size: 64}}
    sb3: *lander
  gym-halfcheetah:
    title: PPO, MuJoCo's HalfCheetah
    peers: [sbx/one thread, sb3/one thread]
    scanrl:
      defaults: [/agent: ppo, /env: gymnasium/halfcheetah]
      env: {num_envs: 1}
      policy: {update_epochs: 10}
      train: {total_timesteps: 6144, max_rollout_steps: 512, batch_size: 64, eval_episodes: 1}
    sbx: &cheetah
      num_envs: 1
      episodes: 1
      config: {env: HalfCheetah-v5, n_steps: 512, batch_size: 64, n_epochs: 10}
    sb3: *cheetah
