title: PBT of PPO, CartPole
peers: [evorl/a device per core]
other_peers: [evorl]
scanrl:
  defaults: [/agent@target_workflow: ppo, /env: gymnax/cartpole]
  env: {num_envs: 4}
  pop_size: 8
  num_iters: 10
  workflow_steps_per_iter: 20
  warmup_steps: 20
  search_space: {lr: {low: 0.0001, high: 0.003, log: true}}
  target_workflow:
    policy:
      update_epochs: 4
      model_cfg: {hidden_sizes: [64, 64], activation: relu} # EvoRL's PPO has no other
      optim_cfg: {anneal_lr: false}
    train: {max_rollout_steps: 128, batch_size: 128, eval_episodes: 16, save_interval: 0}
evorl:
  config:
    env: {env_name: CartPole-v1, env_type: gymnax, max_episode_steps: 500}
    pop_size: 8
    num_iters: 10
    workflow_steps_per_iter: 20
    warmup_steps: 20
    bottom_ratio: 0.25
    top_ratio: 0.25
    search_space: {lr: {low: 0.0001, high: 0.003}}
    perturb_factor: {lr: 0.2}
    num_eval_envs: 16
    eval_episodes: 16
    checkpoint: {enable: false}
    target_workflow:
      workflow_cls: evorl.algorithms.ppo.PPOWorkflow
      num_envs: 4
      rollout_length: 128
      minibatch_size: 128
      reuse_rollout_epochs: 4
      discount: 0.99
      gae_lambda: 0.95
      gae_horizon: 0
      clip_epsilon: 0.2
      normalize_obs: false
      normalize_gae: true
      loss_weights: {actor_loss: 1.0, critic_loss: 0.5, actor_entropy: -0.01}
      optimizer: {lr: 0.0003, grad_clip_norm: 0.5}
      agent_network:
        actor_hidden_layer_sizes: [64, 64]
        critic_hidden_layer_sizes: [64, 64]
        policy_obs_key: ""
        value_obs_key: ""
      num_eval_envs: 16
      eval_episodes: 16
rejax_counted: # only compiled, by benchmarks.accelerator: the members' training, with no selection
  algorithm: ppo
  config:
    env: CartPole-v1
    total_timesteps: 102400
    num_envs: 4
    num_steps: 128
    num_epochs: 4
    num_minibatches: 4
    max_grad_norm: 0.5
    agent_kwargs: {hidden_layer_sizes: [64, 64], activation: relu}
variants:
  pbt-32:
    title: PBT of PPO, CartPole, 32 members
    scanrl: &sizes {pop_size: 32, num_iters: 8, workflow_steps_per_iter: 10, warmup_steps: 10}
    evorl: {config: *sizes}
