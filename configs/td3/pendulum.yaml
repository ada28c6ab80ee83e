defaults: [/agent: td3, /env: gymnax/pendulum]
policy:
  model_cfg: {hidden_sizes: [64, 64]}
buffer: {capacity: 100_000}
train: {total_timesteps: 20_000, batch_size: 128, lr: 3e-3, eval_episodes: 100}
