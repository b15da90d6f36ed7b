"""`kvoffload.generate`: prefix matching, chunked prefill and the pipeline schedules."""
