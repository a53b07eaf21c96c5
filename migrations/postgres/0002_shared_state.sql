
-- Writers and consumers of version 1 carry on after this. Its relays stop claiming, because their
-- statement names hook_failures: they would obey no setting, and would send what consumers store.
-- `migrate --print` fills in what stands in braces, and adds the relay's functions.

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
    ADD idempotency_key TEXT COLLATE "C",
    -- A copy of the header x-outbox-reference.
    ADD reference TEXT COLLATE "C",
    ADD expires_at BIGINT,
    -- 1 for a copy of a kept message, which is not kept again, and which no confirm hook sees.
    ADD is_resend BIGINT,
    -- Copies from `history`, to filter and group by: the last failure's reason, and two times.
    ADD reason TEXT COLLATE "C",
    ADD first_failed_at BIGINT,
    ADD failed_at BIGINT;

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
CREATE INDEX outbox_messages_reference ON outbox_messages (reference, seq) WHERE reference IS NOT NULL;
CREATE INDEX outbox_messages_deadline ON outbox_messages (lane, expires_at) WHERE expires_at IS NOT NULL;

ALTER TABLE outbox_dead_letters
    -- The lane that a replay returns to.
    ADD lane BIGINT NOT NULL DEFAULT 0,
    -- For a message that died in a queue or a handler: where it was first published.
    ADD origin_exchange TEXT COLLATE "C",
    ADD origin_routing_key TEXT COLLATE "C",
    ADD idempotency_key TEXT COLLATE "C",
    ADD reference TEXT COLLATE "C",
    ADD is_resend BIGINT,
    -- NULL if its death was its first failure.
    ADD first_failed_at BIGINT;

DROP INDEX outbox_dead_letters_parking;
CREATE INDEX outbox_dead_letters_parking ON outbox_dead_letters (lane, ordering_key, seq)
    WHERE ordering_key IS NOT NULL AND discarded_at IS NULL AND reason <> 'expired';
CREATE INDEX outbox_dead_letters_not_parking ON outbox_dead_letters (ordering_key, seq)
    WHERE ordering_key IS NOT NULL AND (discarded_at IS NOT NULL OR reason = 'expired');
CREATE INDEX outbox_dead_letters_discards ON outbox_dead_letters (discarded_at) WHERE discarded_at IS NOT NULL;
CREATE INDEX outbox_dead_letters_reference ON outbox_dead_letters (reference, seq) WHERE reference IS NOT NULL;
CREATE INDEX outbox_dead_letters_origin_exchange ON outbox_dead_letters (origin_exchange, seq)
    WHERE origin_exchange IS NOT NULL;
CREATE INDEX outbox_dead_letters_origin_key ON outbox_dead_letters (origin_routing_key, seq)
    WHERE origin_routing_key IS NOT NULL;

-- A hash of the routing key and the body, which tells a duplicate from a reused id.
ALTER TABLE outbox_inbox ADD fingerprint BIGINT,
    ADD reference TEXT COLLATE "C",
    ADD received_at BIGINT,
    -- 1 once its message has been erased. The id stays, so that no duplicate brings the message back.
    ADD is_erased BIGINT;
CREATE INDEX outbox_inbox_reference ON outbox_inbox (reference, consumer, id) WHERE reference IS NOT NULL;

-- What all processes must agree on. A setting that is off has no row, and each pause has one.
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
    heartbeat_at BIGINT NOT NULL,
    -- JSON: its host, version, broker state, last error and counts.
    report       TEXT
);

-- What the workers did in each minute since 1970, and how many messages were waiting then.
CREATE TABLE outbox_activity (
    minute        BIGINT PRIMARY KEY,
    confirmed     BIGINT NOT NULL,
    handled       BIGINT NOT NULL,
    retried       BIGINT NOT NULL,
    dead_lettered BIGINT NOT NULL,
    backlog       BIGINT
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
    expires_at   BIGINT,
    -- The attempts that failed first, and their record.
    attempts     BIGINT NOT NULL,
    mandatory    BOOLEAN NOT NULL,
    id           TEXT COLLATE "C" NOT NULL,
    exchange     TEXT COLLATE "C" NOT NULL,
    routing_key  TEXT COLLATE "C" NOT NULL,
    ordering_key TEXT COLLATE "C",
    reference    TEXT COLLATE "C",
    history      TEXT,
    properties   BYTEA NOT NULL,
    body         BYTEA NOT NULL
);

ALTER TABLE outbox_sent ALTER body SET STORAGE EXTERNAL;
CREATE INDEX outbox_sent_at ON outbox_sent (sent_at);
CREATE INDEX outbox_sent_id ON outbox_sent (id);
CREATE INDEX outbox_sent_reference ON outbox_sent (reference, seq) WHERE reference IS NOT NULL;
CREATE INDEX outbox_sent_key ON outbox_sent (ordering_key, seq) WHERE ordering_key IS NOT NULL;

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

-- The public interface for any program. The checks are those of `Message` that cost little; the relay
-- makes the others. amqp_properties is for `SqlOutbox`, which has encoded them already.
CREATE VIEW outbox_enqueue AS
SELECT CAST(NULL AS text) AS exchange, CAST(NULL AS text) AS routing_key, CAST(NULL AS bytea) AS body,
    CAST(NULL AS text) AS text, CAST(NULL AS text) AS json, CAST(NULL AS text) AS headers,
    CAST(NULL AS text) AS properties, CAST(NULL AS text) AS id, CAST(NULL AS text) AS ordering_key,
    CAST(NULL AS text) AS idempotency_key, CAST(NULL AS text) AS reference,
    CAST(NULL AS boolean) AS allow_unroutable, CAST(NULL AS timestamptz) AS send_at,
    CAST(NULL AS timestamptz) AS expires_at, CAST(NULL AS bytea) AS amqp_properties
WHERE false;

CREATE FUNCTION outbox_refuse(flaw text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RAISE check_violation USING MESSAGE = 'outbox_enqueue: ' || flaw;
END $$;

-- Postgres's own error would quote the text, and would not name the column.
CREATE FUNCTION outbox_json_type(given text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN json_typeof(CAST(given AS json));
EXCEPTION WHEN data_exception THEN
    RETURN 'invalid';
END $$;

-- Says whether the key was free. A plan made while the tables were small must not scan them later.
CREATE FUNCTION outbox_take_key(wanted text, message_id text, message_seq bigint) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    DELETE FROM outbox_idempotency_keys WHERE name = wanted AND expires_at <= {now} AND NOT {is_waiting};
    -- A key lasts for 24 hours.
    INSERT INTO outbox_idempotency_keys (name, id, seq, stored_at, expires_at)
    VALUES (wanted, message_id, message_seq, {now}, {now} + 86400000) ON CONFLICT (name) DO NOTHING;
    IF FOUND THEN
        RETURN true;
    END IF;
    DELETE FROM outbox_messages WHERE seq = message_seq;
    RETURN false;
END $$;

-- Postgres prepares each expression anew in every transaction, so the checks are nested: a message
-- pays only for the columns that it uses.
CREATE FUNCTION outbox_enqueue_row() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$
DECLARE
    written bigint := {now};
    due bigint;
    deadline bigint;
    stored_seq bigint;
BEGIN
    IF (num_nonnulls(NEW.body, NEW.text, NEW.json) = 1 AND octet_length(NEW.routing_key) <= 255
        AND coalesce(octet_length(NEW.body), octet_length(coalesce(NEW.text, NEW.json))) <= 16777216
        AND coalesce(octet_length(NEW.exchange), 0) <= 255) IS NOT TRUE THEN
        PERFORM outbox_refuse(CASE
            WHEN num_nonnulls(NEW.body, NEW.text, NEW.json) <> 1 THEN 'give exactly one of body, text and json'
            WHEN NEW.routing_key IS NULL THEN 'routing_key is required'
            WHEN octet_length(NEW.routing_key) > 255 THEN 'routing_key is over 255 bytes'
            WHEN octet_length(NEW.exchange) > 255 THEN 'exchange is over 255 bytes'
            ELSE 'body, text or json is over 16 MiB' END);
    END IF;
    IF coalesce(NEW.json, NEW.headers, NEW.properties, NEW.id, NEW.ordering_key, NEW.idempotency_key,
                NEW.reference) IS NOT NULL THEN
        IF NEW.json IS NOT NULL AND outbox_json_type(NEW.json) = 'invalid' THEN
            PERFORM outbox_refuse('json is not valid JSON');
        END IF;
        IF coalesce(NEW.headers, NEW.properties, NEW.reference) IS NOT NULL AND NEW.amqp_properties IS NULL THEN
            IF octet_length(NEW.headers) > 786432 OR outbox_json_type(NEW.headers) <> 'object' THEN
                PERFORM outbox_refuse('headers must be a JSON object that fits in 128 KiB');
            ELSIF octet_length(NEW.properties) > 786432 OR outbox_json_type(NEW.properties) <> 'object' THEN
                PERFORM outbox_refuse('properties must be a JSON object that fits in 128 KiB');
            END IF;
            NEW.id := coalesce(NEW.id, CAST(NEW.properties AS json) ->> 'message_id');
            NEW.amqp_properties := convert_to(CAST(json_build_object(
                'is_json', NEW.json IS NOT NULL, 'reference', NEW.reference,
                'headers', CAST(NEW.headers AS json), 'properties', CAST(NEW.properties AS json)) AS text), 'UTF8');
        END IF;
        IF '' IN (NEW.id, NEW.ordering_key, NEW.idempotency_key, NEW.reference)
           OR greatest(octet_length(NEW.id), octet_length(NEW.ordering_key),
                       octet_length(NEW.idempotency_key), octet_length(NEW.reference)) > 255 THEN
            PERFORM outbox_refuse(name || ' must be 1 to 255 bytes')
            FROM (VALUES ('id', NEW.id), ('ordering_key', NEW.ordering_key),
                         ('idempotency_key', NEW.idempotency_key), ('reference', NEW.reference)) AS given (name, value)
            WHERE octet_length(value) NOT BETWEEN 1 AND 255;
        END IF;
    END IF;
    IF coalesce(NEW.send_at, NEW.expires_at) IS NOT NULL THEN
        IF NEW.send_at IS NOT NULL AND NEW.ordering_key IS NOT NULL THEN
            PERFORM outbox_refuse('send_at would freeze the ordering_key; give one or the other');
        ELSIF NEW.send_at > statement_timestamp() + interval '36600 days' THEN
            PERFORM outbox_refuse('send_at is more than 100 years away');
        ELSIF NEW.expires_at > statement_timestamp() + interval '36600 days' THEN
            PERFORM outbox_refuse('expires_at is more than 100 years away');
        END IF;
        IF NEW.send_at > statement_timestamp() THEN
            due := ceil(date_part('epoch', NEW.send_at) * 1000);
        END IF;
        IF NEW.expires_at IS NOT NULL THEN
            deadline := greatest(round(date_part('epoch', NEW.expires_at) * 1000), 0);
        END IF;
    END IF;
    INSERT INTO outbox_messages (token, lease_until, enqueued_at, due_at, mandatory, id, exchange,
        routing_key, ordering_key, idempotency_key, reference, expires_at, properties, body)
    VALUES ({never_claimed}, written, written, coalesce(due, written), NEW.allow_unroutable IS NOT TRUE,
        -- A UUIDv7: the time, which has 11 hex digits, the version, and the end of a random UUID.
        coalesce(NEW.id, format('0%s-%s-7%s', to_hex(written >> 16), right(to_hex(written), 4),
                                right(CAST(gen_random_uuid() AS text), 21))),
        coalesce(NEW.exchange, ''), NEW.routing_key, NEW.ordering_key, NEW.idempotency_key,
        NEW.reference, deadline,
        coalesce(NEW.amqp_properties, CASE WHEN NEW.json IS NULL THEN bytea '{"is_json":false}'
                                           ELSE bytea '{"is_json":true}' END),
        coalesce(NEW.body, convert_to(coalesce(NEW.text, NEW.json), 'UTF8')))
    RETURNING seq, id INTO stored_seq, NEW.id;
    IF NEW.idempotency_key IS NOT NULL THEN
        IF NOT outbox_take_key(NEW.idempotency_key, NEW.id, stored_seq) THEN
            RETURN NULL;
        END IF;
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER outbox_enqueue_row INSTEAD OF INSERT ON outbox_enqueue
FOR EACH ROW EXECUTE FUNCTION outbox_enqueue_row();

CREATE VIEW outbox_cancel AS SELECT CAST(NULL AS text) AS id, CAST(NULL AS text) AS reference WHERE false;

CREATE FUNCTION outbox_cancel_row() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF num_nonnulls(NEW.id, NEW.reference) <> 1 THEN
        RAISE check_violation USING MESSAGE = 'outbox_cancel: give exactly one of id and reference';
    END IF;
    {cancel}
    RETURN NEW;
END $$;
CREATE TRIGGER outbox_cancel_row INSTEAD OF INSERT ON outbox_cancel
FOR EACH ROW EXECUTE FUNCTION outbox_cancel_row();

-- The two triggers run with their owner's rights, so no caller may choose what their names mean, or
-- attach them to a view of its own.
REVOKE ALL ON FUNCTION outbox_enqueue_row, outbox_cancel_row FROM PUBLIC;
DO $$
DECLARE
    routine text;
BEGIN
    FOREACH routine IN ARRAY ARRAY['outbox_enqueue_row', 'outbox_cancel_row'] LOOP
        EXECUTE format('ALTER FUNCTION %s SET search_path = pg_catalog, %s, pg_temp', routine,
            (SELECT CAST(relnamespace AS regnamespace) FROM pg_class WHERE oid = CAST('outbox_schema' AS regclass)));
    END LOOP;
END $$;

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
                 ON outbox_settings, outbox_workers, outbox_activity, outbox_consumers, outbox_sent,
                    outbox_enqueue, outbox_cancel TO ' || writer;
    END LOOP;
END $$;

INSERT INTO outbox_schema (version, oldest_compatible) VALUES (2, 1);
