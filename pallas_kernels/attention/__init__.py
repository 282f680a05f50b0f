"""Attention over a paged cache, for a tree of new tokens or a run of them."""
