"""Canary and shadow rollouts: the trial of a new version, and the record of its outcome."""
