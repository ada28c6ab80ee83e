"""What training costs on an H100, from XLA's compiled programs. No GPU is needed."""
