backend: pgx
task: tic_tac_toe
