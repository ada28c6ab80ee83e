backend: pgx
task: "2048"
