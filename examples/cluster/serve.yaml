# serve deploy examples/cluster/serve.yaml
# The same text is the serveConfigV2 of a KubeRay RayService.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1 # 0.0.0.0 lets other machines in; set HANDRAIL_API_KEY on the nodes first
  port: 8000

applications:
  - name: handrail
    route_prefix: /
    import_path: handrail.cli.deploy:application
    args:
      serve: [HuggingFaceTB/SmolLM2-135M-Instruct, --replicas, "1:4", --cpus, "2"]
