"""The flags and values that SGLang 1.0.1 and its router have, and pdspec has not. Only data.

Names are without their dashes. A command's own flags and values come first, then the idle flags, and then the absent
features in order. docs/sglang.md lists each absent feature under its `name`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Absent:
    name: str
    flags: str = ""  # names or shell patterns
    values: Mapping[str, str] = field(default_factory=dict)  # by a flag that pdspec has
    advice: str = ""

    @property
    def reason(self) -> str:
        lack = f"pdspec does not have {self.name}"
        return f"{lack}; {self.advice}" if self.advice else lack


@dataclass(frozen=True, slots=True)
class SglangFlags:
    """Those of one of its programs."""

    idle: Mapping[str, str]  # the flags that cannot matter, by the reason
    neutral: str  # each `flag=value` that does not ask for the flag's absent feature
    absent: tuple[Absent, ...]


BUILT_IN_TEMPLATES = Absent(
    "built-in chat templates",
    advice="leave the flag out to use the model's own, or give a Jinja file",
)
# They are not among its `values`, since a file may have such a name.
TEMPLATE_NAMES = """llama-2 llama-4 llama_3_vision llava_llama_3 chatml chatml-llava mistral devstral phi-4-mm
    vicuna_v1.1 internlm2-chat internvl-2-5 qwen2-vl qwen2-audio gme-qwen2-vl deepseek-vl2 deepseek-ocr unlimited-ocr
    paddle-ocr gemma-it minicpmv minicpmv-4.5 minicpmo janus-pro kimi-vl moss-vl points-v15-chat whisper"""
GRPC_TRACES = Absent(
    "OTLP over gRPC",
    advice="give --otlp-traces-endpoint the collector's HTTP address, as in http://localhost:4318",
)
OTHER_ADDRESSES = Absent(
    "worker addresses other than http:// and https:// URLs",
    advice="write one as in http://127.0.0.1:30000",
)
_OTHER_SCHEMES = """mxfp8 bitsandbytes gguf nvfp4_online petit_nvfp4 moe_wna16 w4afp8 auto-round auto-round-int8
    modelslim mxfp_w4a8 quark quark_int4fp8_moe quark_mxfp4 mlx_q4 mlx_q8 humming"""

SERVER = SglangFlags(
    idle={
        "it is always so": """enable-cache-report enable-mixed-chunk sleep-on-idle enable-metrics-for-all-schedulers
            disaggregation-decode-enable-radix-cache disaggregation-decode-enable-local-prefill
            enable-pd-role-switch weight-loader-disable-mmap""",
        "each request's end is always logged, and its text never": """log-requests log-requests-level
            log-requests-format""",
        "there is no log of steps or of HTTP requests": """decode-log-interval log-level-http
            uvicorn-access-log-exclude-prefixes""",
        "a worker warms up without a request": "skip-server-warmup pre-warm-nccl",
        "a worker's ranks find each other's ports and links": "nccl-port engine-info-bootstrap-port enable-p2p-check",
        "the balancer's --policy places requests": "load-balance-method",
        "text is handled on the balancer's own threads": """tokenizer-worker-num detokenizer-worker-num
            enable-tokenizer-batch-encode disable-tokenizer-batch-decode enable-dynamic-batch-tokenizer
            dynamic-batch-tokenizer-batch-size dynamic-batch-tokenizer-batch-timeout batch-notify-size""",
        "each step's tokens are sent at once": "stream-interval",
        "a worker polls at every step": """scheduler-recv-interval disaggregation-decode-polling-interval
            num-continuous-decode-steps""",
        "a model with a vision tower takes images unless it is told not to": "enable-multimodal",
        "acceptance is always exact": "speculative-use-rejection-sampling",
        "the prefix cache keeps all that a decode worker has": "disaggregation-decode-radix-cache-prompt-only",
        "a hybrid model's snapshots work with every feature": "mamba-scheduler-strategy mamba-radix-cache-strategy",
        "it does nothing in SGLang either": """disable-outlines-disk-cache show-time-cost
            triton-attention-reduce-in-fp32""",
        "what it turns off is absent": """disable-flashinfer-autotune flashinfer-mla-disable-ragged
            enforce-disable-flashinfer-allreduce-fusion disable-aiter-allreduce-fusion-in-prefill
            disable-aiter-allreduce-fusion-in-decode disable-flashinfer-cutlass-moe-fp4-allgather
            disable-shared-experts-fusion disable-chunked-prefix-cache disable-attn-tp-gather
            disable-priority-preemption disable-fast-image-processor disable-piecewise-cuda-graph""",
    },
    neutral="""dp-size=1 dp=1 data-parallel-size=1 attn-dp-size=1 attention-data-parallel-size=1
        pp-size=1 pp=1 pipeline-parallel-size=1
        moe-dp-size=1 moe-data-parallel-size=1 dwdp-size=1 attn-cp-size=1 attention-context-parallel-size=1
        dcp-size=1 decode-context-parallel-size=1 gpu-id-step=1
        speculative-draft-kv-cache-dtype=auto fp8-gemm-backend=auto fp4-gemm-backend=auto
        moe-a2a-backend=none moe-runner-backend=auto ep-num-redundant-experts=0 init-expert-location=trivial
        speculative-moe-a2a-backend=none speculative-moe-runner-backend=auto cpu-offload-gb=0
        hicache-write-policy=write_through hicache-ratio=2 hicache-ratio=2.0
        attention-backend=triton prefill-attention-backend=triton decode-attention-backend=triton
        speculative-draft-attention-backend=triton speculative-attention-mode=prefill grammar-backend=llguidance
        cuda-graph-backend-decode=full cuda-graph-backend-prefill=full
        speculative-accept-threshold-single=1 speculative-accept-threshold-single=1.0
        speculative-accept-threshold-acc=1 speculative-accept-threshold-acc=1.0
        schedule-policy=fcfs schedule-conservativeness=1 schedule-conservativeness=1.0 radix-eviction-policy=lru
        disaggregation-decode-allocation-policy=early tokenizer-mode=auto tokenizer-backend=huggingface
        model-impl=auto model-config-parser=auto model-loader-extra-config={} sampling-defaults=model
        mamba-ssm-dtype=float32 mamba-backend=triton linear-attn-backend=triton""",
    absent=(
        Absent(
            "sparse indexers, as in DeepSeek's sparse attention",
            "nsa-* dsa-* *-dsa-* dsv4-* *indexer* c128-page-size",
        ),
        Absent(
            "other schemes of quantisation",
            """quantize-and-serve modelopt-* rl-quant-profile enable-quant-communications torchao-config""",
            {"quantization": _OTHER_SCHEMES, "speculative-draft-model-quantization": _OTHER_SCHEMES},
            "give --quantization int8, int4 or fp8 with a 16-bit checkpoint",
        ),
        Absent(
            "other formats or scales for KV",
            "*-kv-cache-dtype prefill-kv-cache-dequant-dtype quantization-param-path",
            {"kv-cache-dtype": "fp8_e5m2 mxfp8 int8 nvfp4 fp4_e2m1 fp4_mx_block16"},
            "the target and its draft share --kv-cache-dtype, and its scales come from the checkpoint",
        ),
        Absent(
            "a different MTP layer for each depth",
            "enable-multi-layer-eagle",
            advice="leave the flag out, and the first layer drafts every depth",
        ),
        Absent(
            "finer settings for DFLASH and DSPARK",
            "speculative-dflash-[!b]* speculative-dspark-[!b]*",  # all but their block sizes
            advice="--speculative-num-steps gives the depth, and the budget chooses what to verify",
        ),
        Absent(
            "the DFLY, UNO and CLOVER drafters",
            "speculative-dfly-* speculative-domino-* speculative-clover-* uno-lora-path",
            {"speculative-algorithm": "DFLY UNO CLOVER"},
        ),
        Absent(
            "other rules of acceptance",
            "speculative-accept-threshold-* speculative-use-block-verification",
            advice="a draft token is accepted exactly when the target would have sampled it",
        ),
        Absent(
            "draft windows, external n-gram corpora or remote drafters",
            """speculative-draft-window-size speculative-draft-sink-size speculative-ngram-external-* decoupled-spec-*
            spec-trace-dir""",
        ),
        Absent(
            "settings for adaptive speculation",
            "speculative-adaptive-config",
            advice="the budget measures its own costs",
        ),
        Absent("LoRA", "*lora*", advice="merge the adapter into its base model"),
        Absent(
            "audio, video, separate encoders or finer settings for images",
            """mm-[!p]* mm-p[!r]* mm-pre* mm-processor-* *-mm-* encoder-* *-to-encoder language-only media-url-* asr-*
            image-processor-backend enable-token-space-processor enable-precise-embedding-interpolation""",
            advice="--mm-process-config sets the size of images, and --language-model-only turns them off",
        ),
        Absent(
            "all-to-all backends for experts, such as DeepEP",
            "*moe-a2a-backend deepep-* fuseep-mode flashinfer-a2a-dispatch-type *-batch-overlap tbo-*",
            advice="leave the flag out, and --ep-size adds the experts' outputs by an all-reduce",
        ),
        Absent(
            "expert load balancing, or redundant or elastic experts",
            """*eplb* ep-num-redundant-experts ep-dispatch-algorithm ep-join-* init-expert-location enable-waterfill
            expert-distribution-* enable-expert-distribution-metrics expert-balancedness-* elastic-ep-* max-ep-size
            enable-elastic-expert-backup mooncake-ib-device""",
            advice="each expert has one fixed place",
        ),
        Absent(
            "other kernels for experts",
            "*moe-runner-backend *megamoe* *-moe-precision moe-ascend-* enable-fused-moe-* enforce-shared-experts-*",
            advice="leave the flag out",
        ),
        Absent(
            "offloaded experts, or other layouts of them",
            "kt-* *paged-experts* *dwdp-size moe-dense-tp-size *shared-experts-* moe-dp-size moe-data-parallel-size",
            advice="see --tp-size and --ep-size",
        ),
        Absent(
            "data-parallel attention",
            "*-dp-attention* *-dp-lm-head attn-dp-size attention-data-parallel-size *attn-tp* *prefill-delayer*",
            advice="attention is tensor-parallel over all of a worker's ranks",
        ),
        Absent("data parallelism inside a worker", "dp dp-size *-dp-* data-parallel-size", advice="add workers"),
        Absent("pipeline parallelism", "pp pp-* pipeline-parallel-size enable-dynamic-chunking"),
        Absent(
            "context or sequence parallelism",
            "cp-* *-cp *-cp-* dcp-* *context-parallel-size *layernorm-sp* enable-kv-cache-sharding",
        ),
        Absent(
            "other cache tiers, or settings for them",
            """*-hicache* hicache-host-* hicache-io-* hicache-mem-* hicache-ratio hicache-write-policy
            hicache-storage-backend* hicache-storage-key-* hicache-storage-*-partition hicache-storage-prefetch-*
            *hisparse* hierarchical-sparse-* *lmcache* *flexkv*
            *-cache-external-linker* enable-linker-* disaggregation-decode-enable-offload-kvcache
            disaggregation-decode-retraction-backup disaggregation-decode-host-receive-threshold""",
            advice="it has --enable-hierarchical-cache, --hicache-size and --hicache-storage-dir",
        ),
        Absent(
            "a worker that chooses its own role",
            "auto-balance",
            advice="give the flag to `pdspec lb` or `pdspec up`",
        ),
        Absent(
            "settings for recurrent state",
            "*mamba* linear-attn-* *replayssm* hybrid-cache-*",
            advice="leave the flag out, as states are float32 and share the pool with KV",
        ),
        Absent(
            "looped or diffusion models",
            """*engram* ple-offload-* *-swa-bounded-replay inkling2-* training-free-loop enable-scattered-sconv
            dllm-*""",
        ),
        Absent(
            "embeddings, scoring or returned internals",
            """is-embedding disable-normalize-embedding enable-mis prefill-only-disable-kv-cache *hidden-state*
            sampling-mask-max-tokens enable-return-routed-experts""",
        ),
        Absent("devices other than CPUs and NVIDIA GPUs", "mlx-*", {"device": "npu xpu hpu musa mps"}),
        Absent(
            "a choice of kernels or of grammar backend",
            """*attention-backend speculative-attention-mode sampling-backend grammar-backend *-gemm-backend
            triton-attention-* *flashinfer* *flashmla* *monokernel* *megakernel enable-lean-attention
            enable-fused-qk-norm-rope enable-tf32-matmul enable-fp32-lm-head *lm-head-* *-allreduce-fusion
            enable-nccl-nvls enable-symm-mem enable-torch-symm-mem enable-mscclpp boundary-reduction""",
            advice="leave the flag out",
        ),
        Absent("torch.compile", "*torch-compile*", advice="leave the flag out"),
        Absent(
            "finer settings for CUDA graphs",
            """cuda-graph-config cuda-graph-backend-* cuda-graph-*-prefill cuda-graph-prefill-max-context
            context-bucket cuda-graph-persistence* disable-cuda-graph-padding enable-cudagraph-gc""",
        ),
        Absent(
            "batch-invariant GPU kernels",
            "enable-deterministic-inference rl-on-policy-target",
            advice="a CPU worker is always batch-invariant",
        ),
        Absent(
            "the Ascend, MoRI and test transports",
            values={"disaggregation-transfer-backend": "ascend mori fake mooncake_tcp"},
            advice="use nixl, libfabric or zmq",
        ),
        Absent(
            "other scheduling, eviction and memory policies",
            """schedule-* *priority* *uniboost* shortest-prefill-* retraction-policy prefill-decode-interval*
            prefill-max-requests max-running-requests-cap min-free-slots-delay num-reserved-decode-tokens
            optimistic-prefill-attempts radix-eviction-* radix-cache-backend strip-thinking-cache swa-*
            disable-hybrid-swa-memory enable-unified-memory enable-page-major-kv-layout
            disaggregation-decode-* disaggregation-max-top-logprobs-num""",
        ),
        Absent(
            "offloading or updating weights",
            """cpu-offload-gb offload-* enable-memory-saver *weights-cpu-backup *weight-version* checkpoint-*
            custom-weight-loader""",
        ),
        Absent(
            "other loaders for weights and tokenizers",
            """model-loader-extra-config model-impl model-config-parser model-checksum modelexpress-config
            weight-loader-* weight-cache-* remote-instance-* startup-weight-load-mode delete-ckpt-after-loading
            decrypted-* speculative-draft-load-format tokenizer-mode tokenizer-backend skip-tokenizer-init""",
            {
                "load-format": """pt instanttensor npcache sharded_state presharded gguf expert_pack bitsandbytes
                    mistral layered flash_rl remote remote_instance fastsafetensors private runai_streamer"""
            },
            "safetensors and PyTorch files load with no flag",
        ),
        Absent(
            "other formats of tool calls",
            values={
                "tool-call-parser": """apertus2509 beam cohere_command4 deepseekv32 deepseekv4
                    deepseekv41 dots ergo ernie55 flint gemma4 gigachat3 gigachat35 gigachat4
                    granite_toolcall_parser hunyuan inkling inkling2 interns1 iquest_q1 k2_horizon kimi_k3 lfm2
                    ling3 mimo minicpm5 minimax-m2 minimax-m3 muse nanbeige poolside_v1 pythonic qwen3_coder qwen4
                    response_template spark25 step3 step3p5 step5 trinity xing4_0 zyphra_xml"""
            },
            advice="--help lists those that it has",
        ),
        Absent(
            "other formats of thoughts",
            "enable-strict-thinking",
            {
                "reasoning-parser": """apertus2509 beam cohere_command4 ergo ernie55 gemma4 hunyuan inkling
                    k2_horizon kimi kimi_k3 minimax-m3 minimax-append-think mistral muse response_template"""
            },
            "it sets apart what stands between <think> and </think>, and reads gpt-oss's and Granite's thoughts",
        ),
        Absent(
            "a server-wide switch for incremental output",
            "incremental-streaming-output stream-output",
            advice="set the field incremental_stream in each /generate request",
        ),
        Absent(
            "server-wide defaults for requests",
            """default-chat-template-kwargs preferred-sampling-params sampling-defaults allow-auto-truncate
            stream-response-default-include-usage return-input-ids return-output-ids constrained-json-*
            hf-chat-template-name completion-template""",
        ),
        Absent(
            "stored responses, sessions or hosted tools",
            "enable-response-store file-storage-path tool-server enable-streaming-session enable-session-radix-cache",
        ),
        Absent(
            "custom code or watermarks in generation",
            """enable-custom-logit-processor trust-request-chat-template *watermark watermark-* forward-hooks warmups
            custom-sigquit-handler stat-loggers""",
        ),
        Absent("a separate key for administration", "admin-api-key", advice="--cluster-token guards /admin"),
        Absent(
            "other settings for the listener",
            """fastapi-root-path *http2* enable-http-worker-reuseport grpc-* sidecar* ssl-keyfile-password
            enable-ssl-refresh""",
        ),
        Absent(
            "other settings for processes",
            "use-ray gated-launch-port gpu-id-step numa-node gc-* soft-watchdog-timeout",
            advice="see --base-gpu-id, --watchdog-timeout and `pdspec up --ray-address`",
        ),
        Absent(
            "other metrics, logs and debugging aids",
            """bucket-* *-tokens-buckets *-metrics-* *-metric-labels enable-mfu-metrics enable-forward-pass-metrics
            kv-events-config load-publish-endpoint load-snapshot-* log-requests-target log-schedule-decisions
            enable-request-time-stats-logging trace-modules otlp-service-name crash-dump-folder debug-* kv-canary*
            msprobe-* enable-profile-cuda-graph enable-layerwise-nvtx-marker disaggregation-enable-kv-checksum""",
        ),
    ),
)

ROUTER = SglangFlags(
    idle={
        "it is always so": "enable-igw",
        "the balancer learns the model from its workers": "model-path model tokenizer-path reasoning-parser",
        "the balancer waits for workers without limit": "worker-startup-timeout-secs worker-startup-check-interval",
        "the balancer watches each worker over an open connection": """health-check-interval-secs
            health-check-timeout-secs health-check-endpoint health-failure-threshold health-success-threshold
            disable-health-check""",
        "what it turns off is absent": "disable-circuit-breaker",
    },
    neutral="backend=sglang history-backend=none tool-call-parser=auto max-concurrent-requests=-1",
    absent=(
        Absent(
            "other placement policies, or settings for them",
            """cache-threshold balance-*-threshold bucket-adjust-interval-secs eviction-interval* max-tree-size
            max-idle-secs assignment-mode""",
            {"policy": "manual bucket", "prefill-policy": "manual bucket", "decode-policy": "manual"},
        ),
        Absent(
            "the router's retries and circuit breaker",
            "retry-* disable-retries cb-*",
            advice="see --max-retries and --failover-timeout",
        ),
        Absent(
            "the router's rate and size limits",
            "max-concurrent-requests queue-size queue-timeout-secs rate-limit-* max-payload-size",
            advice="see --max-queued-requests",
        ),
        Absent(
            "discovery through the Kubernetes API",
            "service-discovery* selector *-selector",
            advice="give --prefill and --decode the DNS names of headless Services",
        ),
        Absent(
            "text settings on the balancer",
            "chat-template tool-call-parser tokenizer-cache-*",
            advice="give --chat-template and --tool-call-parser to the workers",
        ),
        Absent("data parallelism inside a worker", "dp-aware", advice="add workers"),
        Absent("workers other than its own", "backend"),
        Absent(
            "stored responses, sessions or hosted tools",
            "history-backend oracle-* postgres-* redis-* mcp-config-path",
        ),
        Absent(
            "client certificates, JWTs or roles",
            "client-cert-path client-key-path ca-cert-paths jwt-* control-plane-*",
            advice="see --cluster-token and --ssl-ca-certs",
        ),
        Absent("a separate port for metrics", "prometheus-port prometheus-host", advice="/metrics is on --port"),
        Absent("other metrics, logs and debugging aids", "log-dir prometheus-duration-buckets request-id-headers"),
    ),
)
