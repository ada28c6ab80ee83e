backend: playground
task: CartpoleBalance
