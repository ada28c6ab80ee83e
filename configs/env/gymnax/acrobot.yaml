backend: gymnax
task: Acrobot-v1
