"""Runs models that have an encoder and a decoder: their searches, cache and programs."""
