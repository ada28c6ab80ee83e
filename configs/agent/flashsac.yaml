policy: {type: flashsac, updates_per_epoch: 8}
buffer: {type: ReplayBuffer, capacity: 1_000_000}
train: {max_rollout_steps: 8, batch_size: 256, lr: 3e-4, eval_interval: 250, save_interval: 2500}
