apiVersion: 1
providers:
  - {name: switchyard, type: file, options: {path: /etc/dashboards}}
