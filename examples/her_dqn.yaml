# For plain DQN, which never finds the reward: python algos/dqn.py --config examples/her_dqn.yaml
# The discount, width, batch and learning rate are those of Andrychowicz et al. (2017).
defaults: [/agent: dqn]
env:
  backend: custom
  task: bit_flip.py:BitFlip
  env_kwargs: {bits: 20}
  num_envs: 16
  info: {success: last}
policy:
  type: her_dqn.py
  gamma: 0.98
  double_q: true
  dueling: true
  updates_per_epoch: 8
  model_cfg: {hidden_sizes: [256]}
  exploration_config: {final_epsilon: 0.1, epsilon_timesteps: 20_000}
train: {total_timesteps: 100_000, max_rollout_steps: 4, batch_size: 128, lr: 1e-3, eval_interval: 150, eval_episodes: 256}
