policy: {type: r2d2, updates_per_epoch: 2}
buffer: {type: ReplayBuffer, capacity: 100_000, sampler: {type: prioritized}}
train: {max_rollout_steps: 16, batch_size: 32, lr: 5e-4, eval_interval: 500, save_interval: 10_000}
