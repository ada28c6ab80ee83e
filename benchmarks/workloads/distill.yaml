# It has no peer that runs these tasks. The teacher is a PPO of the student's size.
title: Distillation, Pendulum, 64×64
teacher: true
scanrl:
  defaults: [/agent: distill, /env: gymnax/pendulum]
  env: {num_envs: 16}
  policy: {model_cfg: {hidden_sizes: [64, 64]}}
  train: {total_timesteps: 1024000, max_rollout_steps: 32, batch_size: 128}
variants:
  distill-256:
    title: Distillation, Pendulum, 256×256
    scanrl:
      env: {num_envs: 256}
      policy: {model_cfg: {hidden_sizes: [256, 256]}}
      train: {total_timesteps: 327680, batch_size: 2048}
