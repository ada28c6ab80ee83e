# Three adversaries chase one agent. Each side's return depends on how well the other plays.
defaults: [/agent: mappo, /env: jaxmarl/simple_tag]
env: {num_envs: 128}
policy:
  share_weights: false
  gamma: 0.95
  gae_lambda: 0.9
  normalize_obs: true
  normalize_reward: true
  model_cfg: {activation: relu}
cluster: {train_worker_num: auto}
train:
  total_timesteps: 2_000_000
  max_rollout_steps: 32
  lr: 1e-3
  eval_episodes: 256
  rank_by: adversary
