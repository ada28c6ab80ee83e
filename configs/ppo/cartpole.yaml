defaults: [/agent: ppo, /env: gymnax/cartpole]
env: {num_envs: 4}
policy: {gamma: 0.98, entropy_coeff: 0, update_epochs: 10, normalize_reward: true}
train: {total_timesteps: 100_000, lr: 3e-3, eval_interval: 50, save_interval: 500}
