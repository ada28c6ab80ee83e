# POPGym's RepeatPreviousHard: name the suit of the card 63 steps back. It needs the extra `popgym`.
# With another memory, also give '~policy.model_cfg.memory_window'.
defaults: [/agent: ppo_rnn, /env: gymnasium/repeat_previous]
env: {num_envs: 16}
policy:
  gamma: 0 # an action changes no reward but its own
  update_epochs: 2
  model_cfg: {hidden_sizes: [16], memory: transformer, memory_size: 16, memory_window: 81}
train:
  total_timesteps: 80_000
  max_rollout_steps: 64
  batch_size: 256
  lr: 3e-3
  eval_interval: 40
