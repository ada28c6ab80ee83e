"""One adapter per suite. Private: the harness loads them by name."""
