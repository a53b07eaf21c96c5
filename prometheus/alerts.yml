# Prometheus alert rules for lapin-outbox. Add this file to `rule_files`.
#
# Every process reports the same counts for the outbox's tables, so those are taken with `max`.
# The last rule needs RabbitMQ's metrics for each queue: /metrics/per-object, or
# /metrics/detailed?family=queue_coarse_metrics.
groups:
  - name: lapin-outbox
    rules:
      - alert: OutboxNewDeadLetters
        expr: sum by (job, outbox, reason) (increase(lapin_outbox_dead_lettered_total[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Messages of {{ $labels.outbox }} are dying as {{ $labels.reason }}
          action: >-
            Run `lapin-outbox --name {{ $labels.outbox }} dead summary` for the cause. Mend it, then
            run `lapin-outbox --name {{ $labels.outbox }} dead replay --reason {{ $labels.reason }}`.

      # For letters that no scraped process counted, such as those of `lapin-outbox archive`.
      - alert: OutboxDeadLettersAreGrowing
        expr: >-
          max by (job, outbox) (delta(lapin_outbox_dead_letters[10m])) > 0
          unless sum by (job, outbox) (increase(lapin_outbox_dead_lettered_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: The dead letters of {{ $labels.outbox }} are growing
          action: >-
            Run `lapin-outbox --name {{ $labels.outbox }} dead summary --since 1h` for the cause.
            Mend it, and replay them.

      - alert: OutboxBacklogIsOld
        expr: max by (job, outbox) (lapin_outbox_oldest_pending_seconds) > 300
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A message of {{ $labels.outbox }} has waited over five minutes
          action: >-
            Run `lapin-outbox --name {{ $labels.outbox }} status` for what is retrying or parked, and
            why. If nothing is, see that a relay runs and reaches the broker.

      - alert: OutboxReceivedIsOld
        expr: max by (job, outbox) (lapin_outbox_oldest_received_seconds) > 300
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A message that a consumer of {{ $labels.outbox }} stored is unhandled after five minutes
          action: >-
            Run `lapin-outbox --name {{ $labels.outbox }} status` for what is retrying or parked, and
            why. If nothing is, see that the consumer runs, under the same queue and name.

      # Messages pass through this state all the time where only some relays have the hook, so the
      # backlog must be old as well.
      - alert: OutboxMessagesAwaitHook
        expr: >-
          max by (job, outbox) (lapin_outbox_awaiting_hook_messages) > 0
          and max by (job, outbox) (lapin_outbox_oldest_pending_seconds) > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Confirmed messages of {{ $labels.outbox }} wait for the confirm hook
          action: >-
            They have reached the broker. See that the service with the hook runs, and that the hook
            succeeds. If no service has one any more, run
            `lapin-outbox --name {{ $labels.outbox }} set confirm-hook off`.

      - alert: OutboxKeyIsParked
        expr: max by (job, outbox) (lapin_outbox_parked_keys) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: An ordering key of {{ $labels.outbox }} waits behind a dead letter
          action: >-
            Run `lapin-outbox --name {{ $labels.outbox }} status` for the letter's id. Then run
            `lapin-outbox --name {{ $labels.outbox }} dead replay --id ID`, or `discard` in place of
            `replay` to go on without it.

      - alert: OutboxBrokerIsDown
        expr: lapin_outbox_broker_state{state=~"down|connecting"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach RabbitMQ"
          action: >-
            The relay's log and /healthz name the cause. Mend the broker, the network or the
            login. Do not restart the relay: nothing is lost, and it reconnects by itself.

      - alert: OutboxBrokerIsBlocked
        expr: lapin_outbox_broker_state{state="blocked"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: RabbitMQ blocks {{ $labels.instance }} over a memory or disk alarm
          action: >-
            Run `rabbitmq-diagnostics alarms`, and free memory or disk. The backlog then drains by
            itself.

      - alert: OutboxIsMisconfigured
        expr: lapin_outbox_misconfigured == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has the wrong virtual host, or cannot declare its topology"
          action: >-
            The relay's log names both virtual hosts, or the exchange or queue that the broker
            refuses. Correct the broker's URL, or make the topology and the broker agree. The
            messages wait meanwhile.

      - alert: OutboxDatabaseIsFailing
        expr: lapin_outbox_database_up == 0 or lapin_outbox_hook_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot claim or settle messages"
          action: >-
            The relay's log names the error, from the database or the confirm hook. Mend that. The
            outbox's counts may be stale meanwhile.

      - alert: OutboxConsumerIsStuck
        expr: lapin_outbox_consumer_up == 0 or lapin_outbox_consumer_paused == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is getting nowhere with {{ $labels.queue }}"
          action: >-
            Its log says whether the queue, the database or the handler fails. Mend that, and it
            resumes by itself.

      - alert: RabbitDeadLetterQueueIsGrowing
        expr: >-
          delta(rabbitmq_queue_messages{queue=~".+[.](dead|unrouted)"}[10m]) > 0
          or delta(rabbitmq_detailed_queue_messages{queue=~".+[.](dead|unrouted)"}[10m]) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Messages are piling up in {{ $labels.queue }}
          action: >-
            Run `lapin-outbox archive --queue {{ $labels.queue }} --until-empty`, then
            `lapin-outbox dead summary`. Keep an archiver running on that queue. Add `--name` if the
            outbox has one.
