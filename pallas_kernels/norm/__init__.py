"""The residual sum and the RMS norm that follows it."""
