backend: gymnax
task: Breakout-MinAtar
