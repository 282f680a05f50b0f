"""The building blocks that all model families share."""
