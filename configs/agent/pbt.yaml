defaults: [/agent@target_workflow: ppo]
search_space:
  lr: {low: 1e-5, high: 1e-2, log: true}
