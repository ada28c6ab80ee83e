policy: {type: ppo_selfplay}
train: {max_rollout_steps: 32, batch_size: 512, lr: 1e-3, eval_episodes: 200}
