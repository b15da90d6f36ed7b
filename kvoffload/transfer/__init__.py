"""Moving KV between tiers. The only home of streams, events, pinning and file I/O."""
