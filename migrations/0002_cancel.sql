-- Cancels the messages with the id NEW.id or the reference NEW.reference. What a consumer has
    -- received is no longer the sender's to cancel. Recording a row as withdrawn, for 25 hours, keeps
    -- a receipt from taking its absence for a confirm.
    {withdraw};
    UPDATE outbox_dead_letters SET discarded_at = {now}
    WHERE {named} AND lane + 0 = 0 AND discarded_at IS NULL;
    -- A letter may have been replayed in between.
    {withdraw};
    -- The period of an idempotency key starts when its message leaves.
    UPDATE outbox_idempotency_keys SET expires_at = {now} + expires_at - stored_at, stored_at = {now}
    WHERE name IN (SELECT idempotency_key FROM outbox_messages WHERE {named});
    -- Puts the next row of each ordering key back in line. Its relay fetches the rest.
    UPDATE outbox_messages SET place = {in_line} WHERE seq IN (
        SELECT seq FROM outbox_messages WHERE place + 0 = {behind} AND seq IN (
            SELECT (SELECT seq FROM outbox_messages
                    WHERE lane = 0 AND ordering_key IS NOT NULL AND place > 0
                      AND ordering_key BETWEEN freed.name AND freed.name AND {named} IS NOT TRUE
                    ORDER BY ordering_key, seq LIMIT 1)
            FROM (SELECT ordering_key AS name FROM outbox_messages WHERE {named}
                  UNION SELECT ordering_key FROM outbox_dead_letters WHERE {named}) AS freed)
        FOR UPDATE SKIP LOCKED);
    DELETE FROM outbox_messages WHERE {named} AND lane + 0 <= 0
        AND EXISTS (SELECT 1 FROM outbox_withdrawn WHERE outbox_withdrawn.seq = outbox_messages.seq);