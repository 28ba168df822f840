# etcdform certs rotate --ca
format: 1
tasks:
  - name: Rotate the CA
    action: rotate_ca
