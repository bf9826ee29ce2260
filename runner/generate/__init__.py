"""Continuing prompts with a language model."""
