from scanrl._cli import console

console()
