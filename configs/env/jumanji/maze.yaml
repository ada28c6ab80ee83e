backend: jumanji
task: Maze-v0
