# etcdform endpoints --apply
format: 1
tasks:
  - name: Give the API servers the members
    action: set_endpoints
