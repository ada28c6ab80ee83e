backend: jaxmarl
task: overcooked
env_kwargs: {layout: cramped_room}
