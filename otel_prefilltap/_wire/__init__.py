"""Recognise an LLM call, and turn its bytes into facts. No I/O and no clock."""
