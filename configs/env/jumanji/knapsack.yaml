backend: jumanji
task: Knapsack-v1
