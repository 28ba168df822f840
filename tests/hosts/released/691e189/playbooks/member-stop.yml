# etcdform member stop
format: 1
tasks:
  - name: Stop the members and hold them down
    action: stop_member
