"""Tracing that is particular to Hugging Face's transformers."""
