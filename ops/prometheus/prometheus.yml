global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The admin port has all that the data port has, and each tenant's use. Scraping both would
  # count everything twice.
  - job_name: appliance
    authorization:
      credentials_file: /secrets/key
    static_configs:
      - targets: ["appliance:30001"]
