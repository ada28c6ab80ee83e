defaults: [/agent: ppo]
env:
  backend: playground
  task: pup.py:Pup
  num_envs: 256
  info: {speed: mean}
  randomize:
    body_mass.*: {scale: {low: 0.7, high: 1.5}}
    actuator_gainprm.*: {scale: {low: 0.8, high: 1.2}}
    body_ipos.torso: {low: [-0.03, -0.01, 0], high: [0.03, 0.01, 0.02]}
    geom_friction.floor: {low: 0.5, high: 1.1}
  schedule: # level ground at first, and then up a slope of 6°
    gravity: {300_000: [0, 0, -9.81], 1_200_000: [-1.03, 0, -9.76]}
  history: 3
  obs_noise: {state: 0.02}
  action_delay: {low: 0, high: 1}
eval_env: # heavier, steeper and more slippery than anything that it trains on
  name: laden
  randomize: {}
  schedule: {}
  init_params: {body_mass.torso: 4.5, gravity: [-1.37, 0, -9.71], geom_friction.floor: 0.45}
  obs_noise: {state: 0.02}
  action_delay: 1
policy:
  gamma: 0.97
  entropy_coeff: 0.003
  normalize_obs: true
  normalize_reward: true
  model_cfg:
    hidden_sizes: [64, 64]
    critic_hidden_sizes: [128, 128]
    activation: swish
    initial_log_std: -0.7
    actor_obs: [state]
cluster: {train_worker_num: auto}
train: {total_timesteps: 2_000_000, max_rollout_steps: 16, batch_size: 512, lr: 1e-3, eval_interval: 100, save_interval: 200}
