defaults: [/agent: ppo, /env: gymnax/cartpole]
env: {num_envs: 4}
train: {total_timesteps: 500_000, lr: 1e-3, eval_interval: 50, save_interval: 500}
