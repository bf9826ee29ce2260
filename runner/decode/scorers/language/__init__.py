"""Scores a Hugging Face language model on the generation engine."""
