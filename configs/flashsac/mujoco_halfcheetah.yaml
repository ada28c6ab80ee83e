# XQC's networks, narrow enough for a CPU, with faster rates to make up for that.
defaults: [/agent: xqc, /env: gymnasium/halfcheetah]
policy:
  learning_starts: 2000
  policy_delay: 2
  tau: 0.01
  bound_returns: true
  model_cfg: {hidden_sizes: [128, 128, 128], critic_hidden_sizes: [192, 192, 192]}
  optim_cfg: {final_lr_share: 0.3}
train: {total_timesteps: 50_000, lr: 1e-3, eval_episodes: 10}
