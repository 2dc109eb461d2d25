"""Record a short training for the numerical check. `analysis/numerics.py` judges the records."""
