cluster_name: cluster.local
# With flannel or cilium, the workers would get client certificates too.
kube_network_plugin: calico
