"""The Ray Serve application, started by `gevlm serve` or by `serve run serve_app.app:build model=MODEL`."""
