groups:
  - name: leakbpf
    rules:
      # A program that is starting grows too, so the verdict must last.
      - alert: MemoryLeak
        expr: leakbpf_process_verdict{verdict="leak"} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.comm }} (pid {{ $labels.pid }}) on {{ $labels.instance }} is leaking memory"
          description: leakbpf_finding_resident_bytes for the same pid names the line, if the scrape sends the agent's token.
      - alert: MemoryLimitSoon
        expr: leakbpf_process_time_to_limit_seconds < 1800
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.comm }} (pid {{ $labels.pid }}) on {{ $labels.instance }} runs out of memory in {{ $value | humanizeDuration }}"
      - alert: KilledForLackOfMemory
        expr: increase(leakbpf_oom_kills_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: A process on {{ $labels.instance }} was killed for lack of memory
          description: The agent has saved a report in its folder.
