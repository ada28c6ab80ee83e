defaults: [/agent: ppo, /env: brax/inverted_pendulum]
env: {num_envs: 32}
policy: {entropy_coeff: 0, normalize_obs: true, normalize_reward: true}
train: {total_timesteps: 300_000, max_rollout_steps: 32, lr: 1e-3, eval_interval: 100, save_interval: 200}
