backend: jumanji
task: Tetris-v0
