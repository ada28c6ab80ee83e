"""Every trick that is only for speed. Each computes what its plain JAX equivalent would."""
