"""Which models to serve: TensorFlow Serving's config files, and their reloads."""
