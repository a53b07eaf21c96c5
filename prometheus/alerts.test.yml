# promtool test rules prometheus/alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: every alert fires on its trouble, and on nothing else
    interval: 1m
    input_series:
      - {series: 'lapin_outbox_dead_lettered_total{outbox="sick", reason="nacked"}', values: 0 0 1x8}
      - {series: 'lapin_outbox_dead_lettered_total{outbox="well", reason="nacked"}', values: 7x10}
      - {series: 'lapin_outbox_dead_letters{outbox="sick", job="other"}', values: 0+1x10}
      - {series: 'lapin_outbox_dead_letters{outbox="well"}', values: 7x10}
      - {series: 'lapin_outbox_oldest_pending_seconds{outbox="sick"}', values: 0+60x10}
      - {series: 'lapin_outbox_oldest_pending_seconds{outbox="well"}', values: 2x10}
      - {series: 'lapin_outbox_oldest_received_seconds{outbox="sick"}', values: 0+60x10}
      - {series: 'lapin_outbox_oldest_received_seconds{outbox="well"}', values: 2x10}
      - {series: 'lapin_outbox_awaiting_hook_messages{outbox="sick"}', values: 3x10}
      - {series: 'lapin_outbox_awaiting_hook_messages{outbox="well"}', values: 3x10}
      - {series: 'lapin_outbox_misconfigured{outbox="sick"}', values: 1x10}
      - {series: 'lapin_outbox_misconfigured{outbox="well"}', values: 0x10}
      - {series: 'lapin_outbox_parked_keys{outbox="sick"}', values: 1x10}
      - {series: 'lapin_outbox_parked_keys{outbox="well"}', values: 0x10}
      - {series: 'lapin_outbox_broker_state{outbox="sick", state="down"}', values: 1x10}
      - {series: 'lapin_outbox_broker_state{outbox="sick", state="blocked"}', values: 1x10}
      - {series: 'lapin_outbox_broker_state{outbox="well", state="down"}', values: 0x9 1}
      - {series: 'lapin_outbox_broker_state{outbox="well", state="connected"}', values: 1x9 0}
      - {series: 'lapin_outbox_database_up{outbox="sick"}', values: 0x10}
      - {series: 'lapin_outbox_database_up{outbox="well"}', values: 1x10}
      - {series: 'lapin_outbox_consumer_paused{outbox="sick"}', values: 1x10}
      - {series: 'lapin_outbox_consumer_up{outbox="well"}', values: 1x10}
      - {series: 'rabbitmq_queue_messages{outbox="sick", queue="billing.dead"}', values: 0+1x10}
      - {series: 'rabbitmq_queue_messages{outbox="well", queue="billing"}', values: 0+1x10}
    promql_expr_test:
      - expr: count by (outbox) (count by (outbox, alertname) (ALERTS{alertstate="firing"}))
        eval_time: 10m
        exp_samples:
          - {labels: '{outbox="sick"}', value: 12}
