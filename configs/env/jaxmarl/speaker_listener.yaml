backend: jaxmarl
task: MPE_simple_speaker_listener_v4
