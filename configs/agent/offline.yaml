policy: {type: offline}
train: {max_rollout_steps: 100, batch_size: 256, lr: 3e-4, eval_interval: 50, save_interval: 500}
