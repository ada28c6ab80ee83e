# MuJoCo Playground's settings for Unitree's Go1, with its randomiser and a privileged critic. Aims
# at the joystick policy that Zakka et al. (2025) ran on the real robot. It needs MuJoCo Menagerie.
defaults: [/agent: ppo]
env: {backend: playground, task: Go1JoystickFlatTerrain, num_envs: 8192, randomizer: suite}
policy:
  gamma: 0.97
  clip_eps: 0.3
  normalize_obs: true
  model_cfg:
    hidden_sizes: [512, 256, 128]
    activation: swish
    actor_obs: [state]
    critic_obs: [privileged_state]
  optim_cfg: {max_grad_norm: 1, anneal_lr: false}
train:
  total_timesteps: 200_000_000
  max_rollout_steps: 20
  batch_size: 5120
  lr: 3e-4
  eval_interval: 120
  eval_episodes: 128
  save_interval: 240
