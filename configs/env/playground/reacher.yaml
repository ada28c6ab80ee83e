backend: playground
task: ReacherEasy
