"""Short probes that find why speculation is wrong or slow. Each yields findings."""
