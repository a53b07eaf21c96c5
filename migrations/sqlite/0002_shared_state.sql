
-- Writers and consumers of version 1 carry on after this. Its relays stop claiming, because their
-- statement names hook_failures: they would obey no setting, and would send what consumers store.

ALTER TABLE outbox_messages RENAME hook_failures TO hook_attempts;
-- Who works on the row: 0 a relay, -1 the confirm hook, else the consumer with that id.
ALTER TABLE outbox_messages ADD lane INTEGER NOT NULL DEFAULT 0;
-- 0 in line; 1 retrying; 2 behind a stuck message with its ordering key; 3 held back.
ALTER TABLE outbox_messages ADD place INTEGER NOT NULL DEFAULT 0;
-- Set once a process has died holding the row. Counts the deaths while it ran alone.
ALTER TABLE outbox_messages ADD crashes INTEGER;
-- 1 for a replayed dead letter, which is due at once although it was enqueued earlier.
ALTER TABLE outbox_messages ADD is_replay INTEGER NOT NULL DEFAULT 0;
ALTER TABLE outbox_messages ADD idempotency_key TEXT;

DROP INDEX outbox_messages_due;
DROP INDEX outbox_messages_keyed_due;
DROP INDEX outbox_messages_key;
DROP INDEX outbox_messages_retrying;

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

-- The lane that a replay returns to.
ALTER TABLE outbox_dead_letters ADD lane INTEGER NOT NULL DEFAULT 0;
-- For a message that died in a queue or a handler: where it was first published.
ALTER TABLE outbox_dead_letters ADD origin_exchange TEXT;
ALTER TABLE outbox_dead_letters ADD origin_routing_key TEXT;
ALTER TABLE outbox_dead_letters ADD idempotency_key TEXT;

DROP INDEX outbox_dead_letters_parking;
CREATE INDEX outbox_dead_letters_parking ON outbox_dead_letters (lane, ordering_key, seq)
    WHERE ordering_key IS NOT NULL AND discarded_at IS NULL;
CREATE INDEX outbox_dead_letters_origin_exchange ON outbox_dead_letters (origin_exchange)
    WHERE origin_exchange IS NOT NULL;
CREATE INDEX outbox_dead_letters_origin_key ON outbox_dead_letters (origin_routing_key)
    WHERE origin_routing_key IS NOT NULL;

-- A hash of the routing key and the body, which tells a duplicate from a reused id.
ALTER TABLE outbox_inbox ADD fingerprint INTEGER;

-- What all processes must agree on. A setting that is off has no row.
CREATE TABLE outbox_settings (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

INSERT INTO outbox_settings (name, value)
SELECT 'confirm-hook', 'on' WHERE EXISTS (SELECT 1 FROM outbox_messages WHERE lane = -1 AND place <= 1);

-- The relays and consumers that are running. A claim holds while its token is here.
CREATE TABLE outbox_workers (
    id           INTEGER PRIMARY KEY,
    token        INTEGER NOT NULL,
    lane         INTEGER NOT NULL,
    lease        INTEGER NOT NULL,
    heartbeat_at INTEGER NOT NULL
);

-- One row for each consumer, which all of its replicas share.
CREATE TABLE outbox_consumers (
    id            INTEGER PRIMARY KEY,
    queue         TEXT NOT NULL,
    name          TEXT NOT NULL,
    -- The worker that reads the queue, and its prefetch. NULL once it has stopped in good order.
    reader        INTEGER,
    prefetch      INTEGER NOT NULL DEFAULT 0,
    -- For a stream, the offset of the last message stored.
    stream_offset INTEGER,
    -- A hash of the stream's message at offset 0, which tells it from a later stream with its name.
    stream_identity INTEGER,
    UNIQUE (queue, name)
);

-- Confirmed messages, while the setting keep-sent is on.
CREATE TABLE outbox_sent (
    seq          INTEGER PRIMARY KEY,
    enqueued_at  INTEGER NOT NULL,
    sent_at      INTEGER NOT NULL,
    mandatory    INTEGER NOT NULL,
    id           TEXT NOT NULL,
    exchange     TEXT NOT NULL,
    routing_key  TEXT NOT NULL,
    ordering_key TEXT,
    properties   BLOB NOT NULL,
    body         BLOB NOT NULL
);

CREATE INDEX outbox_sent_at ON outbox_sent (sent_at);

-- Version 1 takes a consumer's stored message for one to send. Its cancel would delete the message,
-- and its replay would send the letter to an inbox that drops it as a duplicate.
CREATE TRIGGER outbox_guard_cancel BEFORE INSERT ON outbox_withdrawn
WHEN EXISTS (SELECT 1 FROM outbox_messages WHERE seq = NEW.seq AND lane > 0)
BEGIN
    SELECT RAISE(ABORT, 'a consumer of a later release holds this message; upgrade this program');
END;
CREATE TRIGGER outbox_guard_replay BEFORE DELETE ON outbox_dead_letters
WHEN OLD.lane > 0 AND EXISTS (SELECT 1 FROM outbox_messages WHERE seq = OLD.seq AND id = OLD.id AND is_replay = 0)
BEGIN
    SELECT RAISE(ABORT, 'a consumer of a later release holds this message; upgrade this program');
END;

INSERT INTO outbox_schema (version, oldest_compatible) VALUES (2, 1);
