format: 1
tasks:
  - name: Tell whoever logs in what runs here
    template: {src: motd.j2, dest: /etc/motd.d/etcd}
    tags: [motd]
  - name: Give the monitoring agent its token
    hosts: etcd:kube_control_plane
    when: monitoring_token is defined
    file: {path: /etc/monitoring/token, content: "{{ monitoring_token }}", mode: "0600"}
  - name: Record who owns the cluster
    hosts: etcd[0]
    command:
      cmd: "{{ bin_dir }}/etcdctl.sh put /site/owner {{ site_owner | quote }}"
      unless: '[ "$({{ bin_dir }}/etcdctl.sh get --print-value-only /site/owner)" = {{ site_owner | quote }} ]'
    retries: 3
    delay: 1
