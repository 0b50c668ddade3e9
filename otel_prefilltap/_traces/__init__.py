"""Trace files, Jaeger and Tempo in, calls out."""
