"""Where training runs and what it records."""
