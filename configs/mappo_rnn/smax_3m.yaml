# Three marines against three scripted ones. `eval_info/won` is the share of battles won.
defaults: [/agent: mappo_rnn, /env: jaxmarl/smax_3m]
env: {num_envs: 128}
policy:
  entropy_coeff: 0.01
  update_epochs: 4
  gae_lambda: 0.9
  normalize_obs: true
  normalize_reward: true
  model_cfg: {activation: relu}
cluster: {train_worker_num: auto}
train:
  total_timesteps: 3_000_000
  max_rollout_steps: 64
  batch_size: 2048
  lr: 3e-3
  eval_episodes: 256
