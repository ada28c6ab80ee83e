# XQC's published sizes. Aims at its 6,754 after 50k steps and 8,600 after 100k, on HalfCheetah-v4.
defaults: [/agent: xqc, /env: gymnasium/halfcheetah]
train: {total_timesteps: 100_000, eval_episodes: 10}
