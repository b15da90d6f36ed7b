"""Compares both caches with the stock one on a toy of every causal language model in transformers."""
