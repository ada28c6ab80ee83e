defaults: [/agent@target_workflow: ppo, /env: brax/hopper]
env: {num_envs: 32}
pop_size: 16
num_iters: 25
workflow_steps_per_iter: 20
warmup_steps: 40
score_by: episode_return
frequencies: [1, 5]
perturb_factor: {lr: 1, entropy_coeff: 1, clip_eps: 1, gamma: 1, gae_lambda: 1}
search_space:
  lr: {low: 1e-4, high: 3e-2, log: true}
  entropy_coeff: {low: 1e-4, high: 0.03, log: true}
  clip_eps: {low: 0.05, high: 0.5, log: true}
  gamma: {low: 0.9, high: 0.999}
  gae_lambda: {low: 0.5, high: 0.99}
target_workflow:
  policy:
    update_epochs: 1
    normalize_obs: true
    normalize_reward: true
  train: {max_rollout_steps: 32, batch_size: 256, save_interval: 200}
