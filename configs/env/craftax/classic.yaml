backend: craftax
task: Craftax-Classic-Symbolic-v1
