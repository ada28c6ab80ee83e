# The best return within the limit is 5. Watch episode_info/cost and multiplier.
defaults: [/agent: ppo]
env: {backend: custom, task: "courier.py:Courier", num_envs: 32, info: {cost: sum}}
policy:
  type: constrained_ppo.py
  cost_limit: 4
  multiplier_lr: 0.01
  gae_lambda: 0.5
  entropy_coeff: 0
  model_cfg: {hidden_sizes: [32]}
train: {total_timesteps: 128_000, max_rollout_steps: 16, batch_size: 128, lr: 3e-3, eval_interval: 50}
