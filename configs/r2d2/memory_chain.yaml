defaults: [/agent: r2d2, /env: gymnax/memory_chain]
env: {num_envs: 8}
policy:
  model_cfg: {hidden_sizes: [32], memory_size: 32}
train: {total_timesteps: 30_000, lr: 2e-3, eval_interval: 25}
