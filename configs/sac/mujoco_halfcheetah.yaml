# The settings of Haarnoja et al. (2018). On two cores, a million steps take over an hour.
defaults: [/agent: sac, /env: gymnasium/halfcheetah]
policy: {learning_starts: 10_000}
train: {total_timesteps: 1_000_000, eval_interval: 2500, save_interval: 12_500, eval_episodes: 10}
