"""OpenAI's dialect: /v1/chat/completions and /v1/completions."""
