# etcdform abort
format: 1
tasks:
  - name: Call off what is unfinished
    action: abort
    tags: [always]
