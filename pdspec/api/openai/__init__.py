"""OpenAI's dialects: /v1/chat/completions, /v1/completions and /v1/responses."""
