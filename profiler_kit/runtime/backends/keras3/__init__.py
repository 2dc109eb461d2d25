"""What Keras 3 does alike on TensorFlow and on torch."""
