"""Export stored runs to MLflow and TensorBoard. Either can fail without costing a measurement."""
