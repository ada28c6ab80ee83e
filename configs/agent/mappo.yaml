policy: {type: mappo}
train: {max_rollout_steps: 128, batch_size: 512, lr: 2.5e-4, eval_interval: 100, save_interval: 500}
