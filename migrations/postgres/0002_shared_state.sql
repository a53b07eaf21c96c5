
-- Writers and consumers of version 1 carry on after this. Its relays stop claiming, because their
-- statement names hook_failures: they would obey no setting, and would send what consumers store.
-- `migrate --print` adds the relay's functions to this script.

-- New tables belong beside the old ones, wherever the search path found those.
SELECT set_config('search_path', CAST(CAST(relnamespace AS regnamespace) AS text) || ', '
                                 || current_setting('search_path'), true)
FROM pg_class WHERE oid = CAST('outbox_schema' AS regclass);

-- All at once, in the order in which a handler's transaction and a relay take them, or the
-- migration could deadlock with either.
LOCK TABLE outbox_inbox, outbox_messages, outbox_dead_letters;

ALTER TABLE outbox_messages RENAME hook_failures TO hook_attempts;
ALTER TABLE outbox_messages
    -- Who works on the row: 0 a relay, -1 the confirm hook, else the consumer with that id.
    ADD lane BIGINT NOT NULL DEFAULT 0,
    -- 0 in line; 1 retrying; 2 behind a stuck message with its ordering key; 3 held back.
    ADD place BIGINT NOT NULL DEFAULT 0,
    -- Set once a process has died holding the row. Counts the deaths while it ran alone.
    ADD crashes BIGINT,
    -- 1 for a replayed dead letter, which is due at once although it was enqueued earlier.
    ADD is_replay BIGINT NOT NULL DEFAULT 0,
    ADD idempotency_key TEXT COLLATE "C";

DROP INDEX outbox_messages_due, outbox_messages_keyed_due, outbox_messages_key,
    outbox_messages_retrying;

UPDATE outbox_messages SET place = 1, lane = CASE WHEN hook_attempts > 0 THEN -1 ELSE 0 END
WHERE hook_attempts > 0 OR first_due_at IS NOT NULL AND ordering_key IS NOT NULL;

-- What claims scan, in three ranges: 0 to send at once, 1 waiting for a time, 2 with an ordering key.
CREATE INDEX outbox_messages_ready ON outbox_messages (
    lane,
    (CASE WHEN place = 1 THEN 1 WHEN ordering_key IS NOT NULL THEN 2 WHEN due_at > enqueued_at AND is_replay = 0 THEN 1 ELSE 0 END),
    due_at, seq
) WHERE place <= 1;
CREATE INDEX outbox_messages_key ON outbox_messages (lane, ordering_key, seq)
    WHERE ordering_key IS NOT NULL AND place = 0;
CREATE INDEX outbox_messages_key_aside ON outbox_messages (lane, ordering_key, seq, place, due_at)
    WHERE ordering_key IS NOT NULL AND place > 0;
CREATE INDEX outbox_messages_held ON outbox_messages (exchange, routing_key, seq, due_at)
    WHERE place = 3;
CREATE INDEX outbox_messages_retrying ON outbox_messages (lane, first_due_at, due_at)
    WHERE first_due_at IS NOT NULL;

ALTER TABLE outbox_dead_letters
    -- The lane that a replay returns to.
    ADD lane BIGINT NOT NULL DEFAULT 0,
    -- For a message that died in a queue or a handler: where it was first published.
    ADD origin_exchange TEXT COLLATE "C",
    ADD origin_routing_key TEXT COLLATE "C",
    ADD idempotency_key TEXT COLLATE "C";

DROP INDEX outbox_dead_letters_parking;
CREATE INDEX outbox_dead_letters_parking ON outbox_dead_letters (lane, ordering_key, seq)
    WHERE ordering_key IS NOT NULL AND discarded_at IS NULL;
CREATE INDEX outbox_dead_letters_origin_exchange ON outbox_dead_letters (origin_exchange, seq)
    WHERE origin_exchange IS NOT NULL;
CREATE INDEX outbox_dead_letters_origin_key ON outbox_dead_letters (origin_routing_key, seq)
    WHERE origin_routing_key IS NOT NULL;

-- A hash of the routing key and the body, which tells a duplicate from a reused id.
ALTER TABLE outbox_inbox ADD fingerprint BIGINT;

-- What all processes must agree on. A setting that is off has no row.
CREATE TABLE outbox_settings (
    name  TEXT COLLATE "C" PRIMARY KEY,
    value TEXT NOT NULL
);

INSERT INTO outbox_settings (name, value)
SELECT 'confirm-hook', 'on' WHERE EXISTS (SELECT 1 FROM outbox_messages WHERE lane = -1 AND place <= 1);

-- The relays and consumers that are running. A claim holds while its token is here.
CREATE TABLE outbox_workers (
    id           BIGINT PRIMARY KEY,
    token        BIGINT NOT NULL,
    lane         BIGINT NOT NULL,
    lease        BIGINT NOT NULL,
    heartbeat_at BIGINT NOT NULL
);

-- One row for each consumer, which all of its replicas share.
CREATE TABLE outbox_consumers (
    id            BIGINT PRIMARY KEY,
    queue         TEXT COLLATE "C" NOT NULL,
    name          TEXT COLLATE "C" NOT NULL,
    -- The worker that reads the queue, and its prefetch. NULL once it has stopped in good order.
    reader        BIGINT,
    prefetch      BIGINT NOT NULL DEFAULT 0,
    -- For a stream, the offset of the last message stored.
    stream_offset BIGINT,
    -- A hash of the stream's message at offset 0, which tells it from a later stream with its name.
    stream_identity BIGINT,
    UNIQUE (queue, name)
);

-- Confirmed messages, while the setting keep-sent is on.
CREATE TABLE outbox_sent (
    seq          BIGINT PRIMARY KEY,
    enqueued_at  BIGINT NOT NULL,
    sent_at      BIGINT NOT NULL,
    mandatory    BOOLEAN NOT NULL,
    id           TEXT COLLATE "C" NOT NULL,
    exchange     TEXT COLLATE "C" NOT NULL,
    routing_key  TEXT COLLATE "C" NOT NULL,
    ordering_key TEXT COLLATE "C",
    properties   BYTEA NOT NULL,
    body         BYTEA NOT NULL
);

CREATE INDEX outbox_sent_at ON outbox_sent (sent_at);

-- Version 1 takes a consumer's stored message for one to send. Its cancel would delete the message,
-- and its replay would send the letter to an inbox that drops it as a duplicate.
CREATE FUNCTION outbox_guard_received() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    IF EXISTS (SELECT 1 FROM outbox_messages WHERE seq = coalesce(NEW.seq, OLD.seq)
               AND CASE TG_OP WHEN 'INSERT' THEN lane > 0 ELSE is_replay = 0 END) THEN
        RAISE 'a consumer of a later release holds this message; upgrade this program';
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER outbox_guard_cancel AFTER INSERT ON outbox_withdrawn
FOR EACH ROW EXECUTE FUNCTION outbox_guard_received();
CREATE TRIGGER outbox_guard_replay AFTER DELETE ON outbox_dead_letters
FOR EACH ROW WHEN (OLD.lane > 0) EXECUTE FUNCTION outbox_guard_received();

-- A role that may write messages needs the same rights on the new tables.
DO $$
DECLARE
    writer text;
BEGIN
    FOR writer IN
        SELECT DISTINCT CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE CAST(CAST(grantee AS regrole) AS text) END
        FROM pg_class, aclexplode(relacl)
        WHERE oid = CAST('outbox_messages' AS regclass) AND privilege_type = 'DELETE'
    LOOP
        EXECUTE 'GRANT SELECT, INSERT, UPDATE, DELETE
                 ON outbox_settings, outbox_workers, outbox_consumers, outbox_sent TO ' || writer;
    END LOOP;
END $$;

INSERT INTO outbox_schema (version, oldest_compatible) VALUES (2, 1);
