# List the nodes as targets, and put a copy of the agents' token beside this file:
#   sudo install -o prometheus -m 600 /var/lib/leakbpf/agent-token /etc/prometheus/agent-token
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: leakbpf
    authorization:
      credentials_file: agent-token
    static_configs:
      - targets: ["127.0.0.1:9477"]
