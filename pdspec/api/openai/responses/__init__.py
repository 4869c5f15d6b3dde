"""OpenAI's /v1/responses. Balancers share nothing, so nothing is stored, and each request brings its history."""
