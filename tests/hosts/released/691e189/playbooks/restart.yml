# etcdform restart
format: 1
tasks:
  - name: Restart the members
    action: restart
