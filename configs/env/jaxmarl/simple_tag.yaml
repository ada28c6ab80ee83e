backend: jaxmarl
task: MPE_simple_tag_v3
