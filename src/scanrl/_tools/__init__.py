"""The commands that work on run directories and algorithm files."""
