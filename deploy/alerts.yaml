groups:
  - name: pdspec
    rules:
      - alert: PdspecNoDecodeWorker
        expr: >
          max by (namespace, job) (pdspec_workers{role="decode"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No decode worker takes requests. The balancer's /server_info lists the problems."
      - alert: PdspecNoPrefillWorker
        expr: >
          max by (namespace, job) (pdspec_workers{role="prefill"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No prefill worker takes requests, so decode computes the prompts and streams stutter."
      - alert: PdspecAnswersFail
        expr: >
          sum by (namespace, job) (rate(pdspec_answers_total{outcome="error"}[5m]))
          > 0.01 * sum by (namespace, job) (rate(pdspec_answers_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of responses end in an error."
      - alert: PdspecRequestsRejected
        expr: >
          sum by (namespace, job) (rate(pdspec_answers_total{outcome="rejected"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The queue is full and requests get 429. Add workers of the role that has the queue."
      - alert: PdspecSlowFirstToken
        expr: >
          histogram_quantile(0.99, sum by (namespace, job, le) (rate(pdspec_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 time to first token is over 10 s."
      - alert: PdspecWorkersDie
        expr: >
          sum by (namespace, job) (increase(pdspec_failovers_total[15m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Responses keep moving between workers."
      - alert: PdspecHandoversFail
        expr: >
          rate(pdspec_handoff_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "KV does not reach {{ $labels.worker }}. Run pdspec doctor there."
      - alert: PdspecTransferStuck
        expr: >
          pdspec_stalled_pages > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A stopped peer holds pages of {{ $labels.worker }}. Restart that peer."
      - alert: PdspecPoolTooSmall
        expr: >
          rate(pdspec_preemptions_total[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} keeps computing requests again for want of pages."
      - alert: PdspecKernelFellBack
        expr: >
          pdspec_kernel_fallbacks > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A kernel failed the launch check on {{ $labels.worker }}, which uses a slower path. Its /server_info names it."
      - alert: PdspecAcceptanceCollapsed
        expr: >
          rate(pdspec_guesses_accepted_total{drafter="model", depth="1"}[15m])
          < 0.1 * rate(pdspec_guesses_reached_total{drafter="model", depth="1"}[15m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The draft model is almost never right on {{ $labels.worker }}. Run pdspec check-draft."
      - alert: PdspecTierFails
        expr: >
          max_over_time(pdspec_tier_problem[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier of {{ $labels.worker }} keeps failing, so prefixes are computed again. Its /server_info says why."
