backend: pgx
task: connect_four
