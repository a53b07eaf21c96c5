-- Enqueues from a trigger, on Postgres. Order 1 is committed, and order 2 is rolled back.
--
--     psql "$DATABASE_URL" --set queue=QUEUE --file trigger.sql

CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY);

CREATE FUNCTION announce_order() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO outbox_enqueue (routing_key, json, ordering_key)
    VALUES (TG_ARGV[0], to_json(NEW.id), 'order-' || NEW.id);
    RETURN NULL;
END $$;

CREATE TRIGGER announce_order AFTER INSERT ON orders
FOR EACH ROW EXECUTE FUNCTION announce_order(:'queue');

BEGIN;
INSERT INTO orders (id) VALUES (1);
COMMIT;

BEGIN;
INSERT INTO orders (id) VALUES (2);
ROLLBACK;
