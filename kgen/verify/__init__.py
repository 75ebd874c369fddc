"""The NumPy evaluator, error bounds, Hypothesis strategies and reports."""
