"""Testing and timing scanrl on a GPU, in ten minutes and with no network."""
