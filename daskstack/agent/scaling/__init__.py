"""How many workers each group needs."""
