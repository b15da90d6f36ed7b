"""One sequence's layers and lengths: steps, rollback, rewinding and forking."""
