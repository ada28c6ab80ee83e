backend: gymnax
task: MountainCar-v0
