# Online SAC from the actor of an offline/pendulum run. Give that run as train.init_from.run=RUN,
# and its data as train.dataset=FILE.npz.
defaults: [/sac/pendulum]
policy: {normalize_obs: true}
buffer: {capacity: 1_000_000}
train:
  init_from: {run: runs/offline, only: [actor]}
