"""Runs a Lingvo task's own decode or loss. Only `scorers/lingvo_task.py` imports this package."""
