# etcdform member remove
format: 1
tasks:
  - name: Remove the members
    action: remove_member
  - name: Record the outcome
    action: record
    tags: [always]
