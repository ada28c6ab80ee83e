"""The Python files that a config names, with the modules and assets that they use."""
