"""The models of a server: finding their checkpoints, and loading and unloading versions."""
