# What benchmarks.time_to_score runs. scanrl's side of a task is the config quick/<task>.
# The peers' settings are their own: Rejax's from its configs/ and benchmark/ folders, those of
# SB3 and SBX from RL Baselines3 Zoo, and Brax's from its training notebook.
cartpole:
  score: 475
  seeds: 8
  peers:
    Rejax PPO:
      peer: rejax
      algorithm: ppo
      config: &classic
        env: CartPole-v1
        total_timesteps: 100_000
        agent_kwargs: {activation: tanh}
        num_envs: 5
        num_steps: 100
        num_epochs: 5
        num_minibatches: 5
        learning_rate: 0.00075
        max_grad_norm: 0.5
        gamma: 0.99
        gae_lambda: 0.95
        clip_eps: 0.2
        ent_coef: 0.01
        vf_coef: 0.5
    SBX PPO:
      peer: sbx
      kit: sbx
      algorithm: PPO
      steps: 100_000
      num_envs: 8
      annealed: [learning_rate, clip_range]
      config:
        env: CartPole-v1
        n_steps: 32
        batch_size: 256
        n_epochs: 20
        gamma: 0.98
        gae_lambda: 0.8
        ent_coef: 0.0
        learning_rate: 0.001
        clip_range: 0.2
acrobot:
  score: -100
  seeds: 8
  peers:
    Rejax PPO:
      peer: rejax
      algorithm: ppo
      config: {<<: *classic, env: Acrobot-v1, normalize_observations: true}
    SBX PPO:
      peer: sbx
      kit: sbx
      algorithm: PPO
      steps: 1_000_000
      num_envs: 16
      normalize: true
      config: {env: Acrobot-v1, n_steps: 256, n_epochs: 4, gamma: 0.99, gae_lambda: 0.94, ent_coef: 0.0}
pendulum:
  score: -200
  seeds: 8
  peers:
    Rejax TD3:
      peer: rejax
      one_thread: true
      algorithm: td3
      config:
        env: Pendulum-v1
        total_timesteps: 10_000
        actor_kwargs: {activation: swish}
        critic_kwargs: {activation: swish}
        num_envs: 1
        buffer_size: 10_000
        fill_buffer: 1000
        batch_size: 100
        learning_rate: 0.001
        num_epochs: 1
        gamma: 0.99
        polyak: 0.95
        max_grad_norm: 100
        exploration_noise: 0.3
        target_noise: 0.2
        target_noise_clip: 0.5
        policy_delay: 2
        normalize_observations: true
    SB3 PPO:
      peer: sb3
      one_thread: true
      kit: stable_baselines3
      algorithm: PPO
      steps: 100_000
      num_envs: 4
      config:
        env: Pendulum-v1
        n_steps: 1024
        n_epochs: 10
        gamma: 0.9
        gae_lambda: 0.95
        ent_coef: 0.0
        learning_rate: 0.001
        clip_range: 0.2
        use_sde: true
        sde_sample_freq: 4
breakout:
  score: 25
  seeds: 3
  peers:
    Rejax PPO:
      peer: rejax
      algorithm: ppo
      config:
        env: Breakout-MinAtar
        total_timesteps: 10_000_000 # Rejax times 1M, which is too few for this score
        agent_kwargs: {activation: tanh}
        num_envs: 32
        num_steps: 32
        num_epochs: 4
        num_minibatches: 4
        learning_rate: 0.00025674088686342003
        max_grad_norm: 1
        gamma: 0.995
        gae_lambda: 0.95
        clip_eps: 0.2
        ent_coef: 0.01
        vf_coef: 0.5
hopper:
  score: 1400
  seeds: 3
  peers:
    Brax SAC:
      peer: brax
      algorithm: sac
      task: hopper
      config:
        # The notebook's 6.55M would put the first check past the time limit. Nothing anneals.
        num_timesteps: 23_552
        episode_length: 1000
        num_envs: 128
        batch_size: 512
        grad_updates_per_step: 64
        learning_rate: 0.0006
        discounting: 0.997
        reward_scaling: 30
        normalize_observations: true
        min_replay_size: 8192
        max_replay_size: 1_048_576
lunarlander:
  score: 200
  seeds: 3
  peers:
    SBX PPO:
      peer: sbx
      one_thread: true
      kit: sbx
      algorithm: PPO
      steps: 1_000_000
      num_envs: 16
      config:
        env: LunarLander-v3
        n_steps: 1024
        batch_size: 64
        n_epochs: 4
        gamma: 0.999
        gae_lambda: 0.98
        ent_coef: 0.01
