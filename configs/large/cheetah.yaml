# Aims at the 825 that Brax's PPO reaches in 60M steps (REPPO's result files). The batch sizes and
# rates are MuJoCo Playground's; the networks and the scaling of rewards are not.
defaults: [/agent: ppo, /env: playground/cheetah]
env: {num_envs: 2048}
policy:
  gamma: 0.995
  clip_eps: 0.3
  update_epochs: 16
  normalize_obs: true
  normalize_reward: true
  model_cfg: {hidden_sizes: [256, 256], activation: swish}
  optim_cfg: {max_grad_norm: 1}
train:
  total_timesteps: 60_000_000
  max_rollout_steps: 480
  batch_size: 30_720
  lr: 1e-3
  eval_interval: 6
  eval_episodes: 128
  save_interval: 30
