defaults: [/agent@target_workflow: sac, /env: gymnax/pendulum]
pop_size: 8
num_iters: 15
workflow_steps_per_iter: 100
warmup_steps: 300
search_space:
  lr: {low: 1e-5, high: 1e-2, log: true}
  tau: {low: 1e-3, high: 1e-1, log: true}
target_workflow:
  policy:
    model_cfg: {hidden_sizes: [64, 64]}
  buffer: {capacity: 20_000}
  train: {batch_size: 128}
