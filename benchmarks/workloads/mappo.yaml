# JaxMARL's own settings for IPPO, on one seed and a shorter budget.
title: IPPO, simple_spread
peers: [jaxmarl/one thread]
other_peers: [jaxmarl]
scanrl:
  defaults: [/agent: mappo, /env: jaxmarl/simple_spread]
  env: {num_envs: 16}
  cluster: {train_worker_num: auto}
  policy: {central_critic: false}
  train: {total_timesteps: 491520}
jaxmarl: {config: {}}
variants:
  mappo-256:
    title: IPPO, simple_spread, 256 environments
    peers: [jaxmarl]
    other_peers: [jaxmarl/one thread]
    scanrl: {env: {num_envs: 256}, train: {batch_size: 8192}}
    jaxmarl: {config: {NUM_ENVS: 256}}
