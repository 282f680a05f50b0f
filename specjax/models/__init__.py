"""Pure Flax models: weights only, with the cache passed in."""
