backend: gymnax
task: Freeway-MinAtar
