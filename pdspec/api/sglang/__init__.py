"""SGLang's native dialect: /generate and /abort_request."""
