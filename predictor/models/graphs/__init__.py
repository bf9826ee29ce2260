"""Models that are TensorFlow graphs: Lingvo's, SavedModels and Keras files."""
