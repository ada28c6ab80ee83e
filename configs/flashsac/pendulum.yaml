defaults: [/agent: flashsac, /env: gymnax/pendulum]
policy:
  model_cfg: {hidden_sizes: [32], critic_hidden_sizes: [48]}
buffer: {capacity: 100_000}
train: {total_timesteps: 10_000, batch_size: 128, lr: 2e-3, eval_episodes: 100}
