"""The public names. They check their arguments, and put the other packages together."""
