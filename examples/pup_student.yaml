# It learns from a run of pup_teacher.yaml, with only its own noisy sensors and their history.
defaults: [/agent: distill]
env:
  backend: playground
  task: pup.py:Pup
  num_envs: 128
  info: {speed: mean}
  randomize:
    body_mass.*: {scale: {low: 0.7, high: 1.5}}
    actuator_gainprm.*: {scale: {low: 0.8, high: 1.2}}
    body_ipos.torso: {low: [-0.03, -0.01, 0], high: [0.03, 0.01, 0.02]}
    geom_friction.floor: {low: 0.5, high: 1.1}
  init_params: {gravity: [-1.03, 0, -9.76]} # where the teacher's schedule ends
  history: 3
  obs_noise: {state: 0.02}
  action_delay: {low: 0, high: 1}
policy:
  gamma: 0.97
  normalize_obs: true
  normalize_reward: true
  model_cfg:
    hidden_sizes: [64, 64]
    critic_hidden_sizes: [128, 128]
    activation: swish
    actor_obs: [state]
cluster: {train_worker_num: auto}
train: {total_timesteps: 400_000, max_rollout_steps: 16, batch_size: 256, lr: 3e-3, eval_interval: 100}
