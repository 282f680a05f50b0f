"""Distils a drafter from the target's own answers."""
