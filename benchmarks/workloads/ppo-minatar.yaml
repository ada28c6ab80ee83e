title: PPO, MinAtar Breakout
peers: [rejax]
other_peers: [rejax/one thread, ajax]
scanrl:
  defaults: [/agent: ppo, /env: gymnax/breakout]
  env: {num_envs: 64}
  policy:
    update_epochs: 4
    model_cfg: {hidden_sizes: [64, 64], activation: relu}
    optim_cfg: {anneal_lr: false}
  train: {total_timesteps: &steps 491520, max_rollout_steps: 128, batch_size: 1024, lr: 0.003}
rejax:
  algorithm: ppo
  config:
    env: Breakout-MinAtar
    total_timesteps: *steps
    num_envs: 64
    num_steps: 128
    num_epochs: 4
    num_minibatches: 8
    learning_rate: 0.003
    max_grad_norm: 0.5
    agent_kwargs: {hidden_layer_sizes: [64, 64], activation: relu}
ajax:
  algorithm: PPO
  config:
    env_id: Breakout-MinAtar
    n_envs: 64
    n_steps: 128
    n_epochs: 4
    num_minibatches: 8
    ent_coef: 0.01
  learning_rate: 0.003
  layers: [64, relu, 64, relu]
variants:
  ppo-minatar-300:
    accelerator_only: true
    title: PPO, MinAtar Breakout, 300 seeds
    scanrl: {num_seeds: 300}
