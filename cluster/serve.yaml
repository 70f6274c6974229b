# With a Ray cluster running: serve deploy cluster/serve.yaml
# To accept remote clients, set host to 0.0.0.0 and add a key_file. See docs/serving.md.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: gevlm
    route_prefix: /
    import_path: serve_app.app:build
    args: # the options of `gevlm serve`; every node must have access to these paths
      model: demo/run/model
      min_replicas: 1
      max_replicas: 2
