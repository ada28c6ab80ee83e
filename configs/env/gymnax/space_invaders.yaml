backend: gymnax
task: SpaceInvaders-MinAtar
