"""What an algorithm file or a suite's adapter imports."""
