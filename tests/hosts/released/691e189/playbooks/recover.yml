# etcdform recover
format: 1
tasks:
  - name: Recover from the best survivor
    action: recover
    tags: [always]
  - name: Record the outcome
    action: record
    tags: [always]
