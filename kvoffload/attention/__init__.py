"""Attention over KV that lies in pieces. Each piece gives an output and a log-sum-exp; these merge exactly."""
