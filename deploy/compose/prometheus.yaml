global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

# The dashboard and the alerts go by these job names.
scrape_configs:
  - job_name: tensoryard-agent
    static_configs: [{targets: ["agent:9401"]}]
    # Without a token, the agent leaves out the series that name workloads.
    authorization: {credentials_file: /auth/metrics-token}
  - job_name: tensoryard-executor
    static_configs: [{targets: ["executor:9402"]}]
  - job_name: tensoryard-profiles
    static_configs: [{targets: ["profiles:9403"]}]
