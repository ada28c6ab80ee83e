# XQC's networks, narrow enough for a CPU, with faster rates to make up for that.
defaults: [/agent: xqc, /env: gymnasium/hopper]
policy:
  learning_starts: 2000
  policy_delay: 2
  tau: 0.01
  bound_returns: true
  model_cfg: {hidden_sizes: [64, 64, 64], critic_hidden_sizes: [128, 128, 128]}
train: {total_timesteps: 50_000, lr: 1e-3, eval_episodes: 10}
