backend: jaxmarl
task: MPE_simple_spread_v3
