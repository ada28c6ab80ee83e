# Three marines against three scripted ones. `eval_info/won` is the share of battles won.
defaults: [/agent: mappo_rnn, /env: jaxmarl/smax_3m]
env: {num_envs: 64}
policy:
  entropy_coeff: 0.003
  update_epochs: 2
  normalize_obs: true
  normalize_reward: true
  model_cfg: {activation: relu}
cluster: {train_worker_num: auto}
train:
  total_timesteps: 1_500_000
  max_rollout_steps: 32
  batch_size: 512
  lr: 2e-3
  eval_episodes: 256
