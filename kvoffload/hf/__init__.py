"""transformers' contract: the cache and its layers, the stand-ins, the masks and the compiled op."""
