"""Runs lowered programs through JAX's PJRT client.

Only `executor`, which joins the rest to graphs and their checkpoints, imports TensorFlow.
"""
