defaults: [/agent: mappo, /env: jaxmarl/speaker_listener]
env: {num_envs: 128}
policy:
  share_weights: false
  gamma: 0.9
  gae_lambda: 0.9
  normalize_obs: true
  normalize_reward: true
  model_cfg: {activation: relu}
cluster: {train_worker_num: auto}
train: {total_timesteps: 1_000_000, max_rollout_steps: 32, lr: 1e-3, eval_episodes: 256}
