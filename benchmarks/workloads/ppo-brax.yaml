title: PPO, brax's hopper
peers: [brax/a device per core]
other_peers: [brax]
scanrl:
  defaults: [/agent: ppo, /env: brax/hopper]
  env: {num_envs: 256}
  cluster: {train_worker_num: auto}
  policy:
    update_epochs: 4
    gamma: 0.97
    entropy_coeff: 0.001
    normalize_obs: true
    model_cfg: {hidden_sizes: [64, 64], activation: swish}
    optim_cfg: {anneal_lr: false}
  train: {total_timesteps: &steps 204800, max_rollout_steps: 10, batch_size: 320, lr: 0.001, eval_episodes: 16}
brax:
  algorithm: ppo
  task: hopper
  network: {policy_hidden_layer_sizes: [64, 64], value_hidden_layer_sizes: [64, 64], activation: swish}
  config:
    num_envs: 256
    unroll_length: 10
    batch_size: 32 # sequences
    num_minibatches: 8
    num_updates_per_batch: 4
    discounting: 0.97
    entropy_cost: 0.001
    clipping_epsilon: 0.2
    max_grad_norm: 0.5
    normalize_observations: true
    learning_rate: 0.001
    num_eval_envs: 16
rejax_counted: # only compiled, by benchmarks.accelerator
  algorithm: ppo
  config:
    env: brax/hopper
    env_params: {backend: positional}
    total_timesteps: *steps
    num_envs: 256
    num_steps: 10
    num_epochs: 4
    num_minibatches: 8
    learning_rate: 0.001
    max_grad_norm: 0.5
    normalize_observations: true
    agent_kwargs: {hidden_layer_sizes: [64, 64], activation: swish}
