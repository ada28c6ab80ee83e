backend: playground
task: CheetahRun
