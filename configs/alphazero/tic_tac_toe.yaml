defaults: [/agent: alphazero, /env: pgx/tic_tac_toe]
env: {num_envs: 128}
policy: {num_simulations: 16, epsilon: 0.35, update_epochs: 4}
train: {total_timesteps: 400_000, lr: 3e-3, eval_interval: 20}
