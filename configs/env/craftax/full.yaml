backend: craftax
task: Craftax-Symbolic-v1
