# Both spellings of a key, and each kind of value.
served_model_name: released
page-size: 8
max_total_tokens: 16384
threads: 1
cluster-token: 007
revision:
trust-remote-code: False
enable-metrics: yes
cuda-graph-bs: [1, 2]
disaggregation-transfer-backend: zmq
speculative-adaptive: false
speculative-num-steps: 3
speculative-eagle-topk: 4
speculative-num-draft-tokens: 12
