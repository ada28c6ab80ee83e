backend: jumanji
task: Snake-v1
