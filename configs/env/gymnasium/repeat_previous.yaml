backend: gymnasium
task: popgym:popgym-RepeatPreviousHard-v0
