backend: playground
task: WalkerWalk
