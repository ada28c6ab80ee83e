# The task hides nothing, so mappo/simple_spread learns it sooner. This is for trying the file.
defaults: [/agent: mappo_rnn, /env: jaxmarl/simple_spread]
env: {num_envs: 64}
policy:
  gamma: 0.9
  gae_lambda: 0.9
  normalize_obs: true
  normalize_reward: true
  model_cfg: {activation: relu}
cluster: {train_worker_num: auto}
train: {total_timesteps: 1_000_000, batch_size: 512, lr: 1e-3, eval_episodes: 256}
