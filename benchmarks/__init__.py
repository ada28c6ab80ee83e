"""Benchmarks. Run each as a module from the top of the checkout: python -m benchmarks.speed"""
