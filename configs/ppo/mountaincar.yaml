defaults: [/agent: ppo, /env: gymnax/mountaincar]
env: {num_envs: 16}
policy: {gae_lambda: 0.98, normalize_obs: true, normalize_reward: true}
train: {total_timesteps: 500_000, max_rollout_steps: 16, batch_size: 64, lr: 3e-3, eval_interval: 200, save_interval: 2000}
