"""A trained policy: loading, evaluating, rendering and exporting it."""
