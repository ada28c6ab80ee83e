policy: {type: alphazero}
train: {max_rollout_steps: 16, batch_size: 256, lr: 1e-3, eval_episodes: 200}
