
-- Writers and consumers of version 1 carry on after this. Its relays stop claiming, because their
-- statement names hook_failures: they would obey no setting, and would send what consumers store.
-- `migrate --print` fills in what stands in braces.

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
-- A copy of the header x-outbox-reference.
ALTER TABLE outbox_messages ADD reference TEXT;
ALTER TABLE outbox_messages ADD expires_at INTEGER;
-- 1 for a copy of a kept message, which is not kept again, and which no confirm hook sees.
ALTER TABLE outbox_messages ADD is_resend INTEGER;
-- Copies from `history`, to filter and group by: the last failure's reason, and two times.
ALTER TABLE outbox_messages ADD reason TEXT;
ALTER TABLE outbox_messages ADD first_failed_at INTEGER;
ALTER TABLE outbox_messages ADD failed_at INTEGER;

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
CREATE INDEX outbox_messages_reference ON outbox_messages (reference, seq) WHERE reference IS NOT NULL;
CREATE INDEX outbox_messages_deadline ON outbox_messages (lane, expires_at) WHERE expires_at IS NOT NULL;

-- The lane that a replay returns to.
ALTER TABLE outbox_dead_letters ADD lane INTEGER NOT NULL DEFAULT 0;
-- For a message that died in a queue or a handler: where it was first published.
ALTER TABLE outbox_dead_letters ADD origin_exchange TEXT;
ALTER TABLE outbox_dead_letters ADD origin_routing_key TEXT;
ALTER TABLE outbox_dead_letters ADD idempotency_key TEXT;
ALTER TABLE outbox_dead_letters ADD reference TEXT;
ALTER TABLE outbox_dead_letters ADD is_resend INTEGER;
-- NULL if its death was its first failure.
ALTER TABLE outbox_dead_letters ADD first_failed_at INTEGER;

DROP INDEX outbox_dead_letters_parking;
CREATE INDEX outbox_dead_letters_parking ON outbox_dead_letters (lane, ordering_key, seq)
    WHERE ordering_key IS NOT NULL AND discarded_at IS NULL AND reason <> 'expired';
CREATE INDEX outbox_dead_letters_not_parking ON outbox_dead_letters (ordering_key, seq)
    WHERE ordering_key IS NOT NULL AND (discarded_at IS NOT NULL OR reason = 'expired');
CREATE INDEX outbox_dead_letters_discards ON outbox_dead_letters (discarded_at) WHERE discarded_at IS NOT NULL;
CREATE INDEX outbox_dead_letters_reference ON outbox_dead_letters (reference, seq) WHERE reference IS NOT NULL;
CREATE INDEX outbox_dead_letters_origin_exchange ON outbox_dead_letters (origin_exchange)
    WHERE origin_exchange IS NOT NULL;
CREATE INDEX outbox_dead_letters_origin_key ON outbox_dead_letters (origin_routing_key)
    WHERE origin_routing_key IS NOT NULL;

-- A hash of the routing key and the body, which tells a duplicate from a reused id.
ALTER TABLE outbox_inbox ADD fingerprint INTEGER;
ALTER TABLE outbox_inbox ADD reference TEXT;
ALTER TABLE outbox_inbox ADD received_at INTEGER;
-- 1 once its message has been erased. The id stays, so that no duplicate brings the message back.
ALTER TABLE outbox_inbox ADD is_erased INTEGER;
CREATE INDEX outbox_inbox_reference ON outbox_inbox (reference, consumer, id) WHERE reference IS NOT NULL;

-- What all processes must agree on. A setting that is off has no row, and each pause has one.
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
    heartbeat_at INTEGER NOT NULL,
    -- JSON: its host, version, broker state, last error and counts.
    report       TEXT
);

-- What the workers did in each minute since 1970, and how many messages were waiting then.
CREATE TABLE outbox_activity (
    minute        INTEGER PRIMARY KEY,
    confirmed     INTEGER NOT NULL,
    handled       INTEGER NOT NULL,
    retried       INTEGER NOT NULL,
    dead_lettered INTEGER NOT NULL,
    backlog       INTEGER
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
    expires_at   INTEGER,
    -- The attempts that failed first, and their record.
    attempts     INTEGER NOT NULL,
    mandatory    INTEGER NOT NULL,
    id           TEXT NOT NULL,
    exchange     TEXT NOT NULL,
    routing_key  TEXT NOT NULL,
    ordering_key TEXT,
    reference    TEXT,
    history      TEXT,
    properties   BLOB NOT NULL,
    body         BLOB NOT NULL
);

CREATE INDEX outbox_sent_at ON outbox_sent (sent_at);
CREATE INDEX outbox_sent_id ON outbox_sent (id);
CREATE INDEX outbox_sent_reference ON outbox_sent (reference, seq) WHERE reference IS NOT NULL;
CREATE INDEX outbox_sent_key ON outbox_sent (ordering_key, seq) WHERE ordering_key IS NOT NULL;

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

-- The public interface for any program. The checks are those of `Message` that cost little; the relay
-- makes the others. amqp_properties is for `SqlOutbox`, which has encoded them already.
-- Other programs' SQLite parses these triggers, so they use nothing newer than 3.24.
CREATE VIEW outbox_enqueue AS
SELECT NULL AS exchange, NULL AS routing_key, NULL AS body, NULL AS text, NULL AS json,
    NULL AS headers, NULL AS properties, NULL AS id, NULL AS ordering_key, NULL AS idempotency_key,
    NULL AS reference, NULL AS allow_unroutable, NULL AS send_at, NULL AS expires_at,
    NULL AS amqp_properties
WHERE 0;

CREATE TRIGGER outbox_enqueue_row INSTEAD OF INSERT ON outbox_enqueue
BEGIN
    SELECT CASE
        WHEN NEW.routing_key IS NULL THEN RAISE(ABORT, 'outbox_enqueue: routing_key is required')
        WHEN (NEW.body IS NULL) + (NEW.text IS NULL) + (NEW.json IS NULL) <> 2
        THEN RAISE(ABORT, 'outbox_enqueue: give exactly one of body, text and json')
        WHEN length(CAST(coalesce(NEW.body, NEW.text, NEW.json) AS BLOB)) > 16777216
        THEN RAISE(ABORT, 'outbox_enqueue: body, text or json is over 16 MiB')
        WHEN NEW.json IS NOT NULL AND NOT json_valid(CAST(NEW.json AS TEXT))
        THEN RAISE(ABORT, 'outbox_enqueue: json is not valid JSON')
        WHEN NEW.headers IS NOT NULL AND CASE
            WHEN typeof(NEW.headers) <> 'text' OR length(CAST(NEW.headers AS BLOB)) > 786432 THEN 1
            WHEN json_valid(NEW.headers) THEN json_type(NEW.headers) <> 'object' ELSE 1 END
        THEN RAISE(ABORT, 'outbox_enqueue: headers must be a JSON object that fits in 128 KiB')
        WHEN NEW.properties IS NOT NULL AND CASE
            WHEN typeof(NEW.properties) <> 'text' OR length(CAST(NEW.properties AS BLOB)) > 786432 THEN 1
            WHEN json_valid(NEW.properties) THEN json_type(NEW.properties) <> 'object' ELSE 1 END
        THEN RAISE(ABORT, 'outbox_enqueue: properties must be a JSON object that fits in 128 KiB')
        WHEN typeof(NEW.exchange) = 'blob' OR instr(CAST(NEW.exchange AS BLOB), x'00')
          OR length(CAST(NEW.exchange AS BLOB)) NOT BETWEEN 0 AND 255
        THEN RAISE(ABORT, 'outbox_enqueue: exchange must be text of at most 255 bytes, with no NUL')
        WHEN typeof(NEW.routing_key) = 'blob' OR instr(CAST(NEW.routing_key AS BLOB), x'00')
          OR length(CAST(NEW.routing_key AS BLOB)) NOT BETWEEN 0 AND 255
        THEN RAISE(ABORT, 'outbox_enqueue: routing_key must be text of at most 255 bytes, with no NUL')
        WHEN typeof(NEW.id) = 'blob' OR instr(CAST(coalesce(NEW.id, json_extract(NEW.properties, '$.message_id')) AS BLOB), x'00')
          OR length(CAST(coalesce(NEW.id, json_extract(NEW.properties, '$.message_id')) AS BLOB)) NOT BETWEEN 1 AND 255
        THEN RAISE(ABORT, 'outbox_enqueue: id must be text of 1 to 255 bytes, with no NUL')
        WHEN typeof(NEW.ordering_key) = 'blob' OR instr(CAST(NEW.ordering_key AS BLOB), x'00')
          OR length(CAST(NEW.ordering_key AS BLOB)) NOT BETWEEN 1 AND 255
        THEN RAISE(ABORT, 'outbox_enqueue: ordering_key must be text of 1 to 255 bytes, with no NUL')
        WHEN typeof(NEW.idempotency_key) = 'blob' OR instr(CAST(NEW.idempotency_key AS BLOB), x'00')
          OR length(CAST(NEW.idempotency_key AS BLOB)) NOT BETWEEN 1 AND 255
        THEN RAISE(ABORT, 'outbox_enqueue: idempotency_key must be text of 1 to 255 bytes, with no NUL')
        WHEN typeof(NEW.reference) = 'blob' OR instr(CAST(NEW.reference AS BLOB), x'00')
          OR length(CAST(NEW.reference AS BLOB)) NOT BETWEEN 1 AND 255
        THEN RAISE(ABORT, 'outbox_enqueue: reference must be text of 1 to 255 bytes, with no NUL')
        -- SQLite stores any bytes as text. In UTF-8, each character is the encoding of its number.
        WHEN printf('%s %s %s %s %s %s', NEW.exchange, NEW.routing_key, NEW.id, NEW.ordering_key,
                    NEW.idempotency_key, NEW.reference) GLOB '*[^ -~]*' AND EXISTS (
            WITH RECURSIVE tails (rest) AS (
                SELECT printf('%s %s %s %s %s %s', NEW.exchange, NEW.routing_key, NEW.id, NEW.ordering_key,
                    NEW.idempotency_key, NEW.reference) UNION ALL SELECT substr(rest, 2) FROM tails WHERE rest <> '')
            SELECT 1 FROM tails WHERE rest <> '' AND char(unicode(rest)) <> substr(rest, 1, 1))
        THEN RAISE(ABORT, 'outbox_enqueue: exchange, routing_key, id, ordering_key, idempotency_key or reference is not UTF-8')
        WHEN NEW.allow_unroutable NOT IN (0, 1)
        THEN RAISE(ABORT, 'outbox_enqueue: allow_unroutable must be 0 or 1')
        WHEN NEW.send_at IS NOT NULL AND NEW.ordering_key IS NOT NULL
        THEN RAISE(ABORT, 'outbox_enqueue: send_at would freeze the ordering_key; give one or the other')
        -- A number from before 2001 is more likely a Julian day than a time.
        WHEN NEW.send_at IS NOT NULL AND (CASE WHEN typeof(NEW.send_at) = 'text' THEN (julianday(NEW.send_at) - 2440587.5) * 86400000 ELSE NEW.send_at * 1000 END
             BETWEEN 1e12 AND {now} + 3162240000000) IS NOT TRUE
        THEN RAISE(ABORT, 'outbox_enqueue: send_at must be a time like 2030-01-31T09:00:00Z, or seconds since 1970, after 2001 and within 100 years')
        WHEN NEW.expires_at IS NOT NULL AND (CASE WHEN typeof(NEW.expires_at) = 'text' THEN (julianday(NEW.expires_at) - 2440587.5) * 86400000 ELSE NEW.expires_at * 1000 END
             BETWEEN 1e12 AND {now} + 3162240000000) IS NOT TRUE
        THEN RAISE(ABORT, 'outbox_enqueue: expires_at must be a time like 2030-01-31T09:00:00Z, or seconds since 1970, after 2001 and within 100 years')
    END;
    DELETE FROM outbox_idempotency_keys
    WHERE name = NEW.idempotency_key AND expires_at <= {now} AND NOT {is_waiting};
    INSERT INTO outbox_messages (token, lease_until, enqueued_at, due_at, mandatory, id, exchange,
        routing_key, ordering_key, idempotency_key, reference, expires_at, properties, body)
    SELECT {never_claimed}, written, written,
        max(written, coalesce(CAST(CASE WHEN typeof(NEW.send_at) = 'text' THEN (julianday(NEW.send_at) - 2440587.5) * 86400000 ELSE NEW.send_at * 1000 END + 0.9 AS INTEGER), 0)),
        NOT coalesce(NEW.allow_unroutable, 0),
        -- A UUIDv7: the time, the version, the variant, and random bits.
        coalesce(NEW.id, json_extract(NEW.properties, '$.message_id'),
                 printf('%08x-%04x-7%03x-%04x-%012x', written >> 16, written & 65535, random() & 4095,
                        random() & 16383 | 32768, random() & 281474976710655)),
        coalesce(NEW.exchange, ''), NEW.routing_key, NEW.ordering_key, NEW.idempotency_key, NEW.reference,
        CAST(round(CASE WHEN typeof(NEW.expires_at) = 'text' THEN (julianday(NEW.expires_at) - 2440587.5) * 86400000 ELSE NEW.expires_at * 1000 END) AS INTEGER),
        CAST(coalesce(NEW.amqp_properties,
            '{"is_json":' || CASE WHEN NEW.json IS NULL THEN 'false' ELSE 'true' END
            || CASE WHEN NEW.reference IS NULL THEN '' ELSE ',"reference":' || json_quote('' || NEW.reference) END
            || coalesce(',"headers":' || NEW.headers, '') || coalesce(',"properties":' || NEW.properties, '')
            || '}') AS BLOB),
        CAST(coalesce(NEW.body, NEW.text, NEW.json) AS BLOB)
    FROM (SELECT {now} AS written)
    WHERE NOT EXISTS (SELECT 1 FROM outbox_idempotency_keys WHERE name = NEW.idempotency_key);
    -- A key lasts for 24 hours.
    INSERT INTO outbox_idempotency_keys (name, id, seq, stored_at, expires_at)
    SELECT idempotency_key, id, seq, enqueued_at, enqueued_at + 86400000 FROM outbox_messages
    WHERE NEW.idempotency_key IS NOT NULL AND changes() = 1 AND seq = last_insert_rowid();
END;

CREATE VIEW outbox_cancel AS SELECT NULL AS id, NULL AS reference WHERE 0;

CREATE TRIGGER outbox_cancel_row INSTEAD OF INSERT ON outbox_cancel
BEGIN
    SELECT RAISE(ABORT, 'outbox_cancel: give exactly one of id and reference')
    WHERE (NEW.id IS NULL) = (NEW.reference IS NULL);
    {cancel}
END;

INSERT INTO outbox_schema (version, oldest_compatible) VALUES (2, 1);
