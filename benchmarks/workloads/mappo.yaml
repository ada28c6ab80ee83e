# JaxMARL's own settings for IPPO, on one seed and a shorter budget.
mflop_per_step: 0.793
scanrl:
  defaults: [/agent: mappo, /env: jaxmarl/simple_spread]
  env: {num_envs: 16}
  cluster: {train_worker_num: auto}
  policy: {central_critic: false}
  train: {total_timesteps: 1024000}
jaxmarl:
  also: [one thread]
  config: {TOTAL_TIMESTEPS: 1024000}
