"""Accuracy on GSM8K, the grade-school word problems of Cobbe et al. (2021)."""
