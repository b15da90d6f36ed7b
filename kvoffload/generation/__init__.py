"""Our part in `generate`: reuse, chunked prefill, drafting, scoring and compiling by layer."""
