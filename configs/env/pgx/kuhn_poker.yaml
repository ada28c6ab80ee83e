backend: pgx
task: kuhn_poker
