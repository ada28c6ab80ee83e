policy: {type: ppo_rnn}
buffer: {type: RolloutBuffer}
train: {max_rollout_steps: 32, batch_size: 128, lr: 3e-4}
