# prometheus.yml, for the two appliances of ops/compose.fleet.yaml.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: appliance
    authorization:
      credentials_file: /secrets/key
    static_configs:
      - targets: ["appliance:30001", "appliance-2:30001"]
