"""All knowledge of transformers' contract: the caches, their layers, masks, attention and compilation."""
