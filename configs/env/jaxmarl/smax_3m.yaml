backend: jaxmarl
task: HeuristicEnemySMAX
env_kwargs: {scenario: 3m}
info: {won: last}
