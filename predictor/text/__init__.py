"""Tokenizers, chat templates and streamed text. Nothing here imports TensorFlow or JAX."""
