defaults: [/agent@target_workflow: dqn, /env: gymnax/cartpole]
env: {num_envs: 4}
pop_size: 8
num_iters: 16
workflow_steps_per_iter: 50
warmup_steps: 100
search_space:
  lr: {low: 1e-5, high: 1e-2, log: true}
  final_epsilon: {low: 0.01, high: 0.3, log: true}
target_workflow:
  policy:
    n_step: 10
    double_q: true
    updates_per_epoch: 8
    target_period: 256
    model_cfg: {hidden_sizes: [64, 64]}
