etcd:
  hosts:
    cp1.example:
    cp2.example:
    cp3.example:
