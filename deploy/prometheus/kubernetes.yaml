# Scrapes the DaemonSet. Mount the token from its secret beside this file. No pod in another namespace is sent it.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: leakbpf-kubernetes
    authorization:
      credentials_file: agent-token
    kubernetes_sd_configs:
      - role: pod
        namespaces:
          names: [leakbpf]
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_name, __meta_kubernetes_pod_container_port_name]
        regex: leakbpf;metrics
        action: keep
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: instance
