cluster_token: 007
policy: round-robin
prefill-fallback: false
local-prefill-tokens: 0
