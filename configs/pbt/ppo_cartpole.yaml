defaults: [/agent@target_workflow: ppo, /env: gymnax/cartpole]
env: {num_envs: 4}
pop_size: 8
num_iters: 20
workflow_steps_per_iter: 20
search_space:
  lr: {low: 1e-5, high: 1e-2, log: true}
  entropy_coeff: {low: 1e-4, high: 1e-1, log: true}
target_workflow:
  train: {save_interval: 200}
