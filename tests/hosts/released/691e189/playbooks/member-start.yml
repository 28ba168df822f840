# etcdform member start
format: 1
tasks:
  - name: Start the members
    action: start_member
