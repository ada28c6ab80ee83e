policy: {type: distill}
buffer: {type: RolloutBuffer}
train: {max_rollout_steps: 32, batch_size: 128, lr: 1e-3}
