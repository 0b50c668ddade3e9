"""Talk to an OpenAI-compatible server: connections, prompts, warm-up, and why a call failed."""
