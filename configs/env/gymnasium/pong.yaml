# For another game, set env.task, as in ALE/Breakout-v5. Actions are sticky, as v5 has them.
backend: gymnasium
task: ALE/Pong-v5
max_episode_steps: 27_000 # 30 minutes of play
env_kwargs: {frameskip: 1} # as the first wrapper skips frames itself
wrappers:
  - gymnasium.wrappers:AtariPreprocessing # up to 30 no-ops; 4 frames a step; grey, 84×84
  - {type: gymnasium.wrappers:ClipReward, min_reward: -1, max_reward: 1}
  - {type: gymnasium.wrappers:FrameStackObservation, stack_size: 4}
