# IPPO, as each cook sees the whole kitchen. Logged returns are of the plain reward, 20 a soup.
defaults: [/agent: mappo, /env: jaxmarl/overcooked]
env:
  num_envs: 32
  info: {shaped_reward/agent_0: sum, shaped_reward/agent_1: sum}
policy:
  central_critic: false
  gamma: 0.97
  gae_lambda: 0.9
  update_epochs: 2
  normalize_reward: true
  shaping: {info: [shaped_reward/agent_0, shaped_reward/agent_1], fraction: 0.5}
cluster: {train_worker_num: auto}
train: {total_timesteps: 800_000, max_rollout_steps: 64, batch_size: 256, lr: 1.5e-3}
