defaults: [/agent: ppo_selfplay, /env: pgx/kuhn_poker]
env: {num_envs: 128}
policy:
  entropy_coeff: 0.18 # with much less, the policy circles the equilibrium
  update_epochs: 1
train: {total_timesteps: 3_000_000, eval_interval: 50, eval_episodes: 1000}
