"""Turns a Hugging Face causal model into the function that `generate` exports."""
