"""The speed table. This file imports nothing, since the peers may run where JAX is missing."""
