# guard-telemetry serve --print alerts > guard-telemetry.rules.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [guard-telemetry.rules.yml]

scrape_configs:
  # One daemon on each host: deaths, GPUs, and all that its engines publish.
  - job_name: guard-telemetry
    static_configs:
      - targets: ["127.0.0.1:9840"]

  # Each engine: its own series, and the guard's. A hit that both jobs see counts once.
  - job_name: engines
    static_configs:
      - targets: ["127.0.0.1:8000"]
