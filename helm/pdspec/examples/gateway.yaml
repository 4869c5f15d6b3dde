# A route from a Gateway that you already have. Add it to a model's values: -f model.yaml -f gateway.yaml
httpRoute:
  enabled: true
  parentRefs:
    - {name: public, namespace: gateways, sectionName: https}  # its listener must allow routes from this namespace
  hostnames: [llm.example.com]
  timeout: 0s  # none, so that no stream is cut. The balancer's --request-timeout still ends a request
balancer:
  env:
    # The gateway's pods. Balancers then believe its X-Forwarded-For, and share their queue among the real clients.
    - {name: FORWARDED_ALLOW_IPS, value: 10.0.0.0/8}
