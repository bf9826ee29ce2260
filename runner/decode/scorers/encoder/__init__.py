"""Scores a text encoder: a classifier by its labels, and an embedding model by similarity."""
