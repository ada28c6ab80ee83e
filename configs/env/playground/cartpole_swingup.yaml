backend: playground
task: CartpoleSwingup
