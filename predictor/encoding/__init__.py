"""Runs a text encoder: its inputs, their packing into batches, its programs and its pooling."""
