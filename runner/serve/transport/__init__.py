"""Ports and connections. They carry bytes between callers and the APIs in `runner.serve.api`."""
