backend: jumanji
task: TSP-v1
