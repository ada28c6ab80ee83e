defaults: [/agent: ppo, /env: gymnax/acrobot]
env: {num_envs: 16}
policy: {gae_lambda: 0.94, entropy_coeff: 0, normalize_obs: true, normalize_reward: true}
train: {total_timesteps: 500_000, lr: 3e-3, eval_interval: 25, save_interval: 250}
