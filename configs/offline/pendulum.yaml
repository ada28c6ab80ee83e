# Give the data, as in train.dataset=FILE.npz. `scanrl collect` makes such a file.
defaults: [/agent: offline, /env: gymnax/pendulum]
policy:
  tau: 0.02
  model_cfg: {hidden_sizes: [64, 64]}
train: {total_timesteps: 30_000, lr: 1e-3, eval_episodes: 100}
