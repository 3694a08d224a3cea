"""The built-in models' networks, and the recognisers'."""
