"""Notice an app's LLM calls, forward their bytes untouched, and note when things happen.

`Tap` decides what is traced, and `Call` follows one HTTP attempt. Neither knows an HTTP library: each
library has a thin shell in `clients/`.
"""
