"""Generating text from a language model: requests, the scheduler, the cache and the programs."""
