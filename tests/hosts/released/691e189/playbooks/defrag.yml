# etcdform defrag
format: 1
tasks:
  - name: Defragment the members
    action: defrag
