"""TensorFlow. Its models are Keras models."""
