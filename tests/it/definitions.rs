//! `lapin-outbox topology`, on RabbitMQ's definitions files.

use serde_json::{Value, json};

use crate::support::*;

async fn check(file: impl AsRef<[u8]>, args: &[&str]) -> Ran {
    let child = command("", "").args(["topology", "check", "-"]).args(args).spawn();
    finish(child.unwrap(), file.as_ref()).await
}

/// The name of each finding.
async fn findings(file: &Value) -> Vec<String> {
    let ran = check(file.to_string(), &["--json"]).await;
    assert_eq!((ran.code, &*ran.err), (i32::from(!ran.out.is_empty()), ""));
    let name =
        |line| serde_json::from_str::<Value>(line).unwrap()["finding"].as_str().unwrap().into();
    ran.out.lines().map(name).collect()
}

fn queue(name: &str, arguments: Value) -> Value {
    json!({"name": name, "vhost": "/", "durable": true, "arguments": arguments})
}

fn exchange(name: &str, kind: &str, arguments: Value) -> Value {
    json!({"name": name, "vhost": "/", "type": kind, "durable": true, "arguments": arguments})
}

fn binding(source: &str, queue: &str, key: &str) -> Value {
    json!({"vhost": "/", "source": source, "destination": queue, "destination_type": "queue", "routing_key": key})
}

#[tokio::test]
async fn the_replay_exchange_needs_no_alternate_exchange() {
    let exchanges =
        ["lapin-outbox.replay", "other"].map(|name| exchange(name, "headers", json!({})));
    assert_eq!(findings(&json!({"exchanges": exchanges})).await, ["no-alternate-exchange:other"]);
}

#[tokio::test]
async fn each_way_to_lose_a_message_is_found() {
    let to = |exchange: &str| json!({"x-dead-letter-exchange": exchange});
    let file = json!({
        "exchanges": [
            exchange("bare", "topic", json!({})),
            exchange("fine", "topic", json!({"alternate-exchange": "net"})),
            exchange("net", "fanout", json!({})),
            exchange("to-missing", "topic", json!({"alternate-exchange": "missing"})),
            exchange("to-unbound", "topic", json!({"alternate-exchange": "unbound"})),
            exchange("unbound", "fanout", json!({})),
            exchange("keyed", "direct", json!({})),
        ],
        "queues": [
            queue("caught", json!({})),
            queue("fine", json!({"x-queue-type": "quorum", "x-dead-letter-exchange": "net"})),
            queue("loop-a", json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "loop-b"})),
            queue("loop-b", json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "loop-a"})),
            queue("retry", json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "wait"})),
            queue("wait", json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "retry", "x-message-ttl": 5})),
            queue("quorum", json!({"x-queue-type": "quorum"})),
            queue("rejecting", json!({"x-max-length": 5, "x-overflow": "reject-publish"})),
            queue("short", json!({"x-max-length": 5})),
            queue("ttl", json!({"x-message-ttl": 5})),
            queue("wrong-key", to("keyed")),
            queue("wrong-pattern", to("keyed")),
            {"name": "transient", "vhost": "/", "durable": false},
        ],
        "bindings": [binding("net", "caught", ""), binding("fine", "wrong-pattern", "order.*"), binding("keyed", "caught", "other")],
    });
    let expected = [
        "no-alternate-exchange:bare",
        "broken-net:to-missing",
        "broken-net:to-unbound",
        "dead-letter-cycle:loop-a",
        "drops-messages:quorum",
        "drops-messages:short",
        "not-durable:transient",
        "drops-messages:ttl",
        "broken-net:wrong-key",
        "broken-net:wrong-pattern",
    ];
    assert_eq!(findings(&file).await, expected);
    let plain = check(file.to_string(), &[]).await.out;
    assert_eq!(plain.matches("\n  fix: ").count(), expected.len());

    let waivers = ["broken-net", "bare", "dead-letter-cycle:loop-a", "drops-messages", "transient"];
    let waivers: Vec<_> = waivers.iter().flat_map(|name| ["--waive", name]).collect();
    assert_eq!(check(file.to_string(), &waivers).await.ok(), "");
}

#[tokio::test]
async fn policies_count_only_in_their_virtual_host_and_only_the_highest() {
    let policy = |pattern: &str, priority: i32, definition: Value| json!({"vhost": "/", "name": pattern, "pattern": pattern, "apply-to": "queues", "priority": priority, "definition": definition});
    let ttl = json!({"x-message-ttl": 5});
    let file = json!({
        "rabbit_version": "3.13.0",
        "exchanges": [exchange("net", "fanout", json!({}))],
        "queues": [
            queue("net", json!({})),
            queue("covered", ttl.clone()),
            queue("shadowed", ttl.clone()),
            {"name": "covered", "vhost": "other", "durable": true, "arguments": ttl},
            {"name": "no-limit-in-3", "vhost": "other", "arguments": {"x-queue-type": "quorum"}},
        ],
        "bindings": [binding("net", "net", "")],
        "policies": [
            policy("^(?!net)", 0, json!({"dead-letter-exchange": "net"})),
            policy("^shadowed$", 1, json!({"queue-version": 2})),
            policy("^covered$", 1, json!({"delivery-limit": 5})),
        ],
    });
    assert_eq!(findings(&file).await, ["drops-messages:shadowed", "drops-messages:covered@other"]);
}

#[tokio::test]
async fn a_file_is_read_as_people_save_it_and_its_secrets_are_never_printed() {
    let file = json!({
        "users": [{"name": "app", "password_hash": "SECRET"}],
        "parameters": [{"component": "shovel", "name": "s", "value": {"src-uri": "amqp://u:SECRET@h"}}],
        "exchanges": [exchange("\x1b[2J", "topic", json!({}))],
    });
    let pretty = format!("{file:#}");
    let clean = check(&pretty, &[]).await;
    let windows = check(format!("\u{feff}\r\n{}\r\n\r\n", pretty.replace('\n', "\r\n")), &[]).await;
    assert!(clean.code == 1 && clean.out == windows.out && !clean.out.contains('\x1b'));
    let cut = check(&pretty[..pretty.len() - 9], &[]).await;
    cut.fails(1, "not JSON");
    let misshapen = check(r#"{"users": "SECRET", "queues": [{}]}"#, &[]).await;
    misshapen.fails(1, "missing field `name`");
    assert!(
        [clean.out, clean.err, cut.err, misshapen.err].iter().all(|said| !said.contains("SECRET"))
    );
    check(b"\xff\xfe{\0", &[]).await.fails(1, "UTF-8");
    check("{}", &[]).await.fails(1, "no exchanges");
}

#[test]
fn the_brokers_own_export_of_the_standard_nets_is_clean_and_can_be_applied() {
    use lapin_outbox::{Broker, Exchange, Queue, Topology};
    run(async |w: &World<sqlx::Sqlite>| {
        let names = ["x", "x.unrouted", "q", "q.dead", "q.delay.5ms"];
        w.own(names);
        let work = Queue::new(w.named("q")).bind(w.named("x"), "key").with_dead_letter_queue();
        let topology = Topology::new()
            .exchange(Exchange::topic(w.named("x")).with_alternate_exchange())
            .queue(work.with_max_length(9).with_delay_queues([ms(5)]));
        Broker::url(&w.url).unwrap().declare(&topology).await.unwrap();

        let export = w.manage("GET", "definitions", Value::Null).await;
        let mut export: Value = serde_json::from_str(&export).unwrap();
        // Other tests share the broker.
        for (section, field) in [("exchanges", "name"), ("queues", "name"), ("bindings", "source")]
        {
            let ours =
                |one: &Value| one[field].as_str().unwrap().starts_with(&format!("{}.", w.name));
            export[section].as_array_mut().unwrap().retain(ours);
        }
        assert_eq!(findings(&export).await, [""; 0]);

        w.remove_queue("q").await;
        let applied = w.cli_with("topology apply -", export.to_string()).await.ok();
        assert!(applied.starts_with("declared 3 exchanges, 4 queues and 3 bindings"), "{applied}");
        assert!(applied.contains("not applied: ") && applied.contains(" user"), "{applied}");
        w.send(&w.named("x"), "key", Default::default(), "").await;
        until("it is routed", async || w.depth("q").await == 1).await;

        let clash = json!({"queues": [{"name": w.named("q"), "type": "classic"}]});
        w.cli_with("topology apply -", clash.to_string()).await.fails(1, "inequivalent arg");
    });
}

/// `arguments`, and those that dead-letter straight to the queue `next`.
fn dead_lettering_to(next: &str, mut arguments: Value) -> Value {
    arguments["x-dead-letter-exchange"] = "".into();
    arguments["x-dead-letter-routing-key"] = next.into();
    arguments
}

#[tokio::test]
async fn a_dead_letter_cycle_that_needs_no_reject_is_found() {
    let cycle = &["dead-letter-cycle:wait"][..];
    for (work, expected) in [
        (json!({"x-max-length": 1}), cycle),
        (json!({"x-message-ttl": 9}), cycle),
        (json!({"x-queue-type": "quorum"}), cycle),
        (json!({"x-queue-type": "quorum", "x-delivery-limit": -1}), &[]),
        (json!({"x-max-length": 1, "x-overflow": "reject-publish"}), &[]),
        (json!({}), &[]),
    ] {
        let file = json!({"queues": [
            queue("work", dead_lettering_to("wait", work)),
            queue("wait", dead_lettering_to("work", json!({"x-message-ttl": 5}))),
        ]});
        assert_eq!(findings(&file).await, expected, "{file}");
    }
}

#[tokio::test]
async fn the_advice_for_a_cycle_with_no_delay_is_to_leave_the_cycle() {
    let file = json!({"queues": [queue("work", dead_lettering_to("work", json!({})))]});
    let said = check(file.to_string(), &[]).await.out;
    assert!(said.contains("outside the cycle") && !said.contains("message-ttl"), "{said}");
}

#[tokio::test]
async fn a_cycle_through_topic_exchanges_is_found_only_where_the_patterns_meet() {
    for (waits_for, expected) in [("order.#", &["dead-letter-cycle:wait"][..]), ("user.*", &[])] {
        let file = json!({
            "exchanges": [exchange("main", "topic", json!({})), exchange("retry", "topic", json!({}))],
            "queues": [
                queue("work", json!({"x-max-length": 1, "x-dead-letter-exchange": "retry"})),
                queue("wait", json!({"x-message-ttl": 5, "x-dead-letter-exchange": "main"})),
                queue("audit", json!({})),
            ],
            "bindings": [
                binding("main", "work", "order.*"), binding("retry", "wait", waits_for),
                binding("main", "audit", "#"), binding("retry", "audit", "#"),
            ],
        });
        assert_eq!(findings(&file).await, expected, "{waits_for}");
    }
}

#[tokio::test]
async fn a_queue_that_dead_letters_what_it_nacks_is_found() {
    let full = json!({"x-max-length": 1, "x-overflow": "reject-publish-dlx"});
    let file = json!({"queues": [queue("work", dead_lettering_to("dead", full)), queue("dead", json!({}))]});
    assert_eq!(findings(&file).await, ["reject-publish-dlx:work"]);
}

#[tokio::test]
async fn operator_policies_and_defaults_count_as_they_do_on_the_broker() {
    let rejecting = json!({"max-length": 5, "overflow": "reject-publish"});
    let dropping = json!({"pattern": "^operator", "apply-to": "queues", "definition": {"overflow": "drop-head"}});
    let file = json!({
        "metadata": {"default_queue_type": "quorum"},
        "exchanges": [{"name": "misspelt", "type": "topic", "arguments": {"x-alternate-exchange": "amq.fanout"}}],
        "queues": [
            {"name": "amq.skipped", "durable": false},
            {"name": "default-type", "type": "classic"},
            {"name": "first-wins", "arguments": {"x-queue-type": "classic", "x-message-ttl": 5}},
            {"name": "first-wins", "arguments": {"x-queue-type": "classic"}},
            {"name": "operator", "arguments": {"x-queue-type": "classic"}},
            {"name": "operator-and-argument", "arguments": {"x-queue-type": "classic", "x-overflow": "reject-publish"}},
            {"name": "replaced", "arguments": {"x-queue-type": "classic"}},
            {"name": "stream", "arguments": {"x-queue-type": "stream"}},
        ],
        "policies": [
            {"name": "rejecting", "pattern": "^operator", "definition": rejecting},
            {"name": "twice", "pattern": "^replaced", "definition": {"message-ttl": 5}},
            {"name": "twice", "pattern": "^stream", "definition": {"expires": 5}},
        ],
        "parameters": [{"component": "operator_policy", "name": "dropping", "value": dropping}],
    });
    let expected = [
        "no-alternate-exchange:misspelt",
        "drops-messages:default-type",
        "drops-messages:first-wins",
        "drops-messages:operator",
    ];
    assert_eq!(findings(&file).await, expected);
}

#[tokio::test]
async fn an_entry_that_cannot_be_declared_is_refused_with_the_cause() {
    let quoted = json!({"queues": [queue("q", json!({"x-message-ttl": "5"}))]});
    check(quoted.to_string(), &[]).await.fails(1, "`x-message-ttl` of queue \"q\" is \"5\"");
    check(r#"{"queues": [{"name": ""}]}"#, &[]).await.fails(1, "empty `name`");
    check(r#"{"exchanges": [{"name": "x"}]}"#, &[]).await.fails(1, "has no `type`");
    let homeless = json!({"vhosts": [{"name": "a"}, {"name": "b"}], "queues": [{"name": "q"}]});
    check(homeless.to_string(), &[]).await.fails(1, "has no `vhost`");
}

#[test]
fn apply_declares_the_queues_that_the_brokers_import_does() {
    run(async |w: &World<sqlx::Sqlite>| {
        let file = |vhost: &str| {
            json!({
                "vhosts": [{"name": vhost, "metadata": {"default_queue_type": "quorum"}}],
                "queues": [
                    {"vhost": vhost, "name": "plain"},
                    {"vhost": vhost, "name": "typed", "type": "classic"},
                    {"vhost": vhost, "name": "temporary", "auto_delete": true},
                    {"vhost": vhost, "name": "twice", "arguments": {"x-message-ttl": 5}},
                    {"vhost": vhost, "name": "twice"},
                    {"vhost": vhost, "name": "amq.skipped"},
                ],
            })
        };
        let (imported, applied) = (w.named("imported"), w.named("applied"));
        w.manage("POST", "definitions", file(&imported)).await;
        w.manage("PUT", &format!("vhosts/{applied}"), json!({})).await;
        let mut uri: lapin::uri::AMQPUri = w.url.parse().unwrap();
        uri.vhost = applied.clone();
        let args = format!("topology apply - --amqp-url {uri}");
        let ran = w.cli_with(&args, file(&applied).to_string()).await;

        let mut exports = Vec::new();
        for vhost in [imported, applied] {
            let export = w.manage("GET", &format!("definitions/{vhost}"), Value::Null).await;
            w.manage("DELETE", &format!("vhosts/{vhost}"), Value::Null).await;
            let export: Value = serde_json::from_str(&export).unwrap();
            let mut queues = export["queues"].as_array().unwrap().clone();
            queues.sort_by_key(|queue| queue["name"].to_string());
            exports.push(queues);
        }
        ran.ok();
        assert_eq!(exports[0], exports[1]);
    });
}

#[test]
fn apply_takes_a_trailing_slash_for_the_default_virtual_host() {
    run(async |w: &World<sqlx::Sqlite>| {
        w.own(["q"]);
        let url = format!("{}/", w.url.trim_end_matches("/%2f"));
        let file = json!({"queues": [queue(&w.named("q"), json!({}))]});
        w.cli_with(&format!("topology apply - --amqp-url {url}"), file.to_string()).await.ok();
        assert_eq!(w.depth("q").await, 0);
    });
}

/// Comparing each queue with each binding would take hours here.
#[tokio::test]
async fn a_hundred_thousand_queues_on_one_topic_dead_letter_exchange_are_checked() {
    let (mut queues, mut bindings) = (Vec::new(), Vec::new());
    for number in 0..50_000 {
        let (work, dead) = (format!("work.{number}"), format!("dead.{number}"));
        queues.push(queue(&work, json!({"x-dead-letter-exchange": "dead", "x-max-length": 9})));
        queues.push(queue(&dead, json!({})));
        let key = if number % 2 == 0 { work.clone() } else { format!("{work}.*") };
        bindings.push(binding("amq.topic", &work, &key));
        bindings.push(binding("dead", &dead, if number % 3 == 0 { "#" } else { &key }));
    }
    let exchanges = [exchange("dead", "topic", json!({}))];
    let file = json!({"exchanges": exchanges, "queues": queues, "bindings": bindings});
    let checked = tokio::time::timeout(PATIENCE * 2, findings(&file)).await;
    assert_eq!(checked.expect("the check hung"), [""; 0]);
}
