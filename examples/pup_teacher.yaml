# A robot whose actor sees what only the simulator knows, and sees it without noise.
defaults: [pup]
env:
  history: null
  obs_noise: 0
  info: {reward/*: sum}
eval_env: {obs_noise: 0}
policy:
  model_cfg: {actor_obs: null}
  optim_cfg: {target_kl: 0.01}
