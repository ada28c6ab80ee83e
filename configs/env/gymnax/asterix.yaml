backend: gymnax
task: Asterix-MinAtar
