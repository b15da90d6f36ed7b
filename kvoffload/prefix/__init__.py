"""What a cache has read and under which model, so that a later prompt can reuse it."""
