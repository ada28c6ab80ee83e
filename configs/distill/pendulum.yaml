# Give the teacher, as in policy.teacher=RUN. ppo/pendulum can go on from the student.
defaults: [/agent: distill, /env: gymnax/pendulum]
env: {num_envs: 16}
policy:
  gamma: 0.95
  gae_lambda: 0.9
  update_epochs: 8
  normalize_obs: true
  normalize_reward: true
  model_cfg: {activation: swish}
train: {total_timesteps: 150_000, lr: 1e-2, eval_interval: 20, eval_episodes: 100}
