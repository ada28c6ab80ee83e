# The new option is a float, so it can be swept. 0 is plain DQN.
defaults: [/agent: dqn]
env: {backend: gymnax, task: "knapsack.py:Knapsack", num_envs: 16}
policy: {type: gap_dqn.py}
sweep: {action_gap: [0, 0.5]}
num_seeds: 4
train: {total_timesteps: 50_000, max_rollout_steps: 4, lr: 1e-3, eval_interval: 100, eval_episodes: 256}
