title: PPO, CartPole
peers: [rejax/one thread, ajax/one thread]
other_peers: [rejax, ajax]
interfaces: [command, scanrl.train]
scanrl:
  defaults: [/agent: ppo, /env: gymnax/cartpole]
  env: {num_envs: 4}
  policy:
    update_epochs: 4
    normalize_reward: true
    model_cfg: {hidden_sizes: [64, 64], activation: tanh}
    optim_cfg: {anneal_lr: false}
  train: {total_timesteps: &steps 499712, max_rollout_steps: 128, batch_size: 128, lr: 0.00025}
rejax:
  algorithm: ppo
  config:
    env: CartPole-v1
    total_timesteps: *steps
    num_envs: 4
    num_steps: 128
    num_epochs: 4
    num_minibatches: 4
    learning_rate: 0.00025
    max_grad_norm: 0.5
    agent_kwargs: {hidden_layer_sizes: [64, 64], activation: tanh}
ajax:
  algorithm: PPO
  config:
    env_id: CartPole-v1
    n_envs: 4
    n_steps: 128
    n_epochs: 4
    num_minibatches: 4
    ent_coef: 0.01
    normalize_rewards: true
    reward_normalization_gamma: 0.99
  learning_rate: 0.00025
  layers: [64, tanh, 64, tanh]
variants:
  ppo-16:
    title: PPO, CartPole, 16 seeds
    peers: [rejax/a device per core, ajax/a device per core]
    interfaces: [command, make_train]
    scanrl: {num_seeds: 16, train: {total_timesteps: 81920}}
  ppo-128: {accelerator_only: true, title: "PPO, CartPole, 128 seeds", scanrl: {num_seeds: 128}}
  ppo-2048: {accelerator_only: true, title: "PPO, CartPole, 2,048 seeds", scanrl: {num_seeds: 2048}}
  ppo-wide:
    title: PPO, CartPole, 256×3
    peers: [rejax]
    other_peers: [ajax]
    interfaces: [command]
    scanrl:
      env: {num_envs: 64}
      policy: {model_cfg: {hidden_sizes: [256, 256, 256], activation: swish}}
      train: {total_timesteps: 65536, batch_size: 2048}
    rejax:
      config:
        num_envs: 64
        agent_kwargs: {hidden_layer_sizes: [256, 256, 256], activation: swish}
    ajax:
      config: {n_envs: 64}
      layers: [256, swish, 256, swish, 256, swish]
