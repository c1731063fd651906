apiVersion: 1
providers:
  - name: appliance
    type: file
    folder: Appliance
    options:
      path: /etc/appliance/dashboards
