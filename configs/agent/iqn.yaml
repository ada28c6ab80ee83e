policy: {type: iqn, updates_per_epoch: 4}
buffer: {type: ReplayBuffer, capacity: 100_000}
train: {max_rollout_steps: 16, batch_size: 64, lr: 5e-4, eval_interval: 500, save_interval: 10_000}
