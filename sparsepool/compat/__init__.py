"""Other libraries' interfaces and checkpoints, as thin adapters."""
