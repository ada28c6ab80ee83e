policy: {type: ppo}
buffer: {type: RolloutBuffer}
train: {max_rollout_steps: 128, batch_size: 128, lr: 3e-4}
