backend: jaxmarl
task: hanabi
