"""Where each layer's KV lies, and within what limits."""
