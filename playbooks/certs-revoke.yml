# etcdform certs revoke
format: 1
tasks:
  - name: Revoke certificates
    action: revoke_certificates
    tags: [always]
