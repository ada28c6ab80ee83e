defaults: [/agent: ppo_rnn, /env: gymnax/memory_chain]
env: {num_envs: 32}
policy:
  model_cfg: {hidden_sizes: [32], memory_size: 32}
train: {total_timesteps: 30_000, max_rollout_steps: 16, lr: 3e-3}
