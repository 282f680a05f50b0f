"""How a token is chosen: the same rule at every node of every tree."""
