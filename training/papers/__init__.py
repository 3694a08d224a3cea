"""The networks and losses of the two papers. Their recipes are in ..recipes."""
