policy: {type: mappo_rnn}
train: {max_rollout_steps: 32, batch_size: 128, lr: 3e-4, eval_interval: 100, save_interval: 500}
