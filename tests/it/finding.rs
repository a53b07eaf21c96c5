//! `find`, and the lists of relays and consumers.

use lapin_outbox::{
    BrokerState, Filter, Found, HandlerError, Message, Pause, Reason, Setting, State,
};
use serde_json::json;

use crate::support::*;

on_both!(
    a_message_in_any_state_is_found_with_why_and_what_happens_next,
    every_filter_agrees_with_a_look_at_each_message,
    a_consumers_messages_are_found_until_its_inbox_forgets_them,
    live_relays_and_consumers_are_known_from_the_database_alone,
    a_relay_is_ready_while_the_broker_is_down_and_not_once_it_has_stopped,
);

#[test]
fn a_relay_is_not_ready_while_its_database_is_down() {
    run::<sqlx::Postgres>(async |w| {
        let link = Proxy::tcp(&w.database_url).await;
        let options = sqlx::postgres::PgPoolOptions::new().acquire_timeout(ms(2000));
        let relay =
            connected(w.builder().relay_pool(options.connect(&link.url).await.unwrap())).await;
        assert!(relay.health().is_ready());
        link.set(|faults| faults.down = true);
        until("it is not ready", async || !relay.health().is_ready()).await;
        link.heal();
        until("it is ready", async || relay.health().is_ready()).await;
        let has_error = async || {
            w.outbox.relays().await.unwrap().iter().any(|relay| relay.last_error.is_some())
        };
        until("the outage is its last error", has_error).await;
    });
}

/// One message in each state but `received`, whose id is the state's name. All have the reference `order`.
pub async fn one_in_each_state<DB: TestDb>(w: &World<DB>) {
    let message = |key, id| w.message(key, id).with_reference("order");
    w.queue("q").await;
    w.outbox.set(Setting::KeepSent(Some(ms(86_400_000)))).await.unwrap();
    w.kill([
        message("q", "sent").with_ordering_key("done"),
        message("typo", "discarded").with_ordering_key("done"),
        message("typo", "dead").with_ordering_key("stuck"),
        message("q", "parked").with_ordering_key("stuck"),
    ])
    .await;
    w.outbox.dead_letters().discard(Filter::all().id("discarded")).await.unwrap();
    w.leave_retrying(vec![message("typo", "retrying").with_ordering_key("slow")]).await;
    w.outbox.pause(Pause::Exchange(w.named("other"))).await.unwrap();
    w.enqueue([
        message("q", "pending").with_ordering_key("slow"),
        message("q", "scheduled").with_delay(ms(3_600_000)),
        Message::new(w.named("other"), "q", "").with_id("paused").with_reference("order"),
    ])
    .await;
}

async fn a_message_in_any_state_is_found_with_why_and_what_happens_next<DB: TestDb>(w: &World<DB>) {
    one_in_each_state(w).await;
    let expected = [
        ("sent", "confirmed", "deleted", None, true),
        ("discarded", "unroutable: ", "until it is restored", None, false),
        ("dead", "NO_ROUTE", "its ordering key", None, false),
        ("parked", "behind \"dead\"", "once that letter is replayed", Some("dead"), false),
        ("retrying", "unroutable: ", "tried again, but no relay is running", None, true),
        ("pending", "which is retrying", "after that message", Some("retrying"), false),
        ("scheduled", "delay", "it is sent", None, true),
        ("paused", "its exchange is paused", "resumed", None, false),
    ];
    let (all, printed) =
        (w.find(Filter::all().reference("order")).await, w.cli_json("find order").await);
    assert_eq!((all.len(), printed.len()), (expected.len(), expected.len()));
    for ((found, printed), (state, why, next, ahead, has_time)) in
        all.iter().zip(printed).zip(expected)
    {
        assert_eq!((&*found.id, found.state.as_str()), (state, state));
        assert!(found.why.contains(why) && found.next.contains(next), "{found:?}");
        assert_eq!(found.waits_behind.as_ref().map(|ahead| &*ahead.id), ahead);
        assert_eq!(found.next_at > Some(std::time::SystemTime::now()), has_time, "{found:?}");
        assert_eq!(
            [&printed["id"], &printed["state"], &printed["why"]],
            [state, state, &found.why]
        );
        assert_eq!(w.cli_json(&format!("find --state {state}")).await, [printed]);
    }
    let table = w.cli("find --ordering-key stuck").await.ok();
    assert!(table.lines().count() == 3 && table.contains("it waits behind \"dead\""), "{table}");
    assert_eq!(w.cli("find made-up").await.ok(), "no message matches\n");
    w.cli("find --state lost").await.fails(2, "retrying");
    assert_eq!(w.cli_json("dead list --state discarded --ordering-key done").await.len(), 1);
}

async fn every_filter_agrees_with_a_look_at_each_message<DB: TestDb>(w: &World<DB>) {
    type Test = Box<dyn Fn(&Found) -> bool>;
    fn test(holds: impl Fn(&Found) -> bool + 'static) -> Test {
        Box::new(holds)
    }
    w.queue("q").await;
    w.outbox.set(Setting::KeepSent(Some(ms(86_400_000)))).await.unwrap();
    let (mut random, names) = (fastrand::Rng::with_seed(15), ["a", "b", "stuck", "order"]);
    let mut name = || *random.choice(&names).unwrap();
    let mut some = |key: &str| [(); 12].map(|()| w.message(key, name()).with_reference(name()));
    w.kill([some("q"), some("typo")].concat()).await;
    one_in_each_state(w).await;
    w.enqueue(
        some("q")
            .into_iter()
            .enumerate()
            .map(|(n, one): (usize, Message)| one.with_ordering_key(names[n % 3])),
    )
    .await;
    let all = w.find(Filter::all()).await;
    assert_eq!(all.len(), 8 + 36);
    let time_of = |found: &Found| found.died_at.or(found.sent_at).or(found.stored_at).unwrap();
    for _ in 0..150 {
        let (mut filter, mut tests) = (Filter::all(), Vec::<Test>::new());
        // One of each kind at most, since a second would replace the first.
        let mut kinds: Vec<u8> = (0..10).collect();
        random.shuffle(&mut kinds);
        for kind in &kinds[..random.usize(1..=3)] {
            let (name, model) =
                (*random.choice(&names).unwrap(), random.choice(&all).unwrap().clone());
            let (is, time) =
                (move |field: &Option<String>| field.as_deref() == Some(name), time_of(&model));
            let (to, states) = (
                model.destination.clone().unwrap(),
                [model.state, *random.choice(State::ALL).unwrap()],
            );
            let added;
            (filter, added) = match kind {
                0 => (filter.id(name), test(move |one| one.id == name)),
                1 => (filter.reference(name), test(move |one| is(&one.reference))),
                2 => (filter.ordering_key(name), test(move |one| is(&one.ordering_key))),
                3 => (
                    filter.named(name),
                    test(move |one| one.id == name || is(&one.reference) || is(&one.ordering_key)),
                ),
                4 => (
                    filter.exchange(&to.exchange),
                    test(move |one| one.destination.as_ref().unwrap().exchange == to.exchange),
                ),
                5 => (
                    filter.routing_key(&to.routing_key),
                    test(move |one| {
                        one.destination.as_ref().unwrap().routing_key == to.routing_key
                    }),
                ),
                6 => (filter.reason(Reason::Unroutable), test(|one| !one.history.is_empty())),
                7 => (filter.since(time), test(move |one| time_of(one) >= time)),
                8 => (filter.until(time), test(move |one| time_of(one) < time)),
                _ => (filter.states(states), test(move |one| states.contains(&one.state))),
            };
            tests.push(added);
        }
        let mut expected: Vec<_> =
            all.iter().filter(|one| tests.iter().all(|test| test(one))).cloned().collect();
        assert_eq!(
            w.outbox.count(filter.clone()).await.unwrap(),
            expected.len() as u64,
            "{filter:?}"
        );
        if random.bool() {
            filter = filter.newest_first();
            expected.reverse();
        }
        assert_eq!(w.find(filter.clone()).await, expected, "{filter:?}");
    }
    assert_eq!(w.find(Filter::all().named("a\0")).await, []);
}

async fn a_consumers_messages_are_found_until_its_inbox_forgets_them<DB: TestDb>(w: &World<DB>) {
    w.create_records().await;
    w.queue("q").await;
    let builder = w.consumer("q").await.retry_policy(hourly_retries());
    let _consumer = Recorder::broken(builder, |delivery| match delivery.id() {
        Some("failing") => Some("no stock".into()),
        Some("dying") => Some(HandlerError::permanent("no such item")),
        _ => None,
    })
    .await;
    let message =
        |id: &str, key: &str| w.message("q", id).with_reference("order").with_ordering_key(key);
    w.enqueue([
        message("failing", "a"),
        message("behind", "a"),
        message("dying", "b"),
        message("parked", "b"),
    ])
    .await;
    w.enqueue((10..30).map(|n| message(&n.to_string(), "c"))).await;
    w.until_effects(20).await;
    w.drained().await;
    w.until_state(State::Retrying, 1).await;
    w.until_state(State::Parked, 1).await;

    let found = w.find(Filter::all().reference("order").queue(w.named("q"))).await;
    assert_eq!(w.outbox.count(Filter::all().named("order")).await.unwrap(), 24);
    let (stored, handled) = found.split_at(4);
    let mut states: Vec<_> =
        stored.iter().map(|one| (&*one.id, one.state, one.is_handled)).collect();
    states.sort();
    let expected = [
        ("behind", State::Received),
        ("dying", State::Dead),
        ("failing", State::Retrying),
        ("parked", State::Parked),
    ];
    assert_eq!(states, expected.map(|(id, state)| (id, state, false)));
    assert!(found.iter().all(|one| one.queue == Some(w.named("q")) && one.stored_at.is_some()));
    assert!(handled.iter().all(|one| one.is_handled && one.state == State::Received));
    assert_eq!(Vec::from_iter(handled.iter().map(|one| one.id.clone())), numbered(10..30));
    assert_eq!(
        w.find_ids(Filter::all().reason(Reason::HandlerFailed).exchange(&w.name)).await.len(),
        2
    );
    let [printed] = &w.cli_json("find --id 17").await[..] else { panic!("not one") };
    assert_eq!([&printed["state"], &printed["handled"]], [&json!("received"), &json!(true)]);
    assert!(w.cli("find failing").await.ok().contains("handler_failed: no stock"));
}

async fn live_relays_and_consumers_are_known_from_the_database_alone<DB: TestDb>(w: &World<DB>) {
    w.create_records().await;
    w.queue("q").await;
    assert!(w.cli("status").await.ok().contains("no relay is running"));
    let link = w.proxy().await;
    let relay = connected(w.builder_at(&link.url).lease(ms(2000))).await;
    let broker = lapin_outbox::Broker::url(&w.url).unwrap();
    let builder = lapin_outbox::ConsumerBuilder::new(w.outbox.clone(), broker, w.named("q"));
    let consumer = Recorder::broken(builder, |_| None).await;
    w.enqueue(w.messages("q", 0..3)).await;
    let mut status = json!(null);
    until("both report their work", async || {
        status = w.cli_json("status").await.remove(0);
        status["relays"][0]["confirmed"] == 3 && status["consumers"][0]["handled"] == 3
    })
    .await;
    for (list, queue) in [("relays", json!(null)), ("consumers", json!(w.named("q")))] {
        let [worker] = &status[list].as_array().unwrap()[..] else { panic!("{status}") };
        assert_eq!([&worker["queue"], &worker["broker"]], [&queue, &json!("connected")]);
        assert_eq!(
            [&worker["process_id"], &worker["version"]],
            [&json!(std::process::id()), &json!(env!("CARGO_PKG_VERSION"))]
        );
        assert_ne!(worker["host"], "");
    }

    link.set(|faults| faults.down = true);
    until("the relay reports the outage", async || {
        let [relay] = &w.outbox.relays().await.unwrap()[..] else { return false };
        let error = relay.last_error.as_ref().map_or("", |error| &error.text);
        matches!(relay.broker, BrokerState::Down(_)) && error.contains("cannot reach the broker")
    })
    .await;
    consumer.shutdown(PATIENCE).await.unwrap();
    relay.shutdown(PATIENCE).await.unwrap();
    assert_eq!(
        (w.outbox.relays().await.unwrap(), w.outbox.consumers().await.unwrap()),
        (vec![], vec![])
    );
    assert_eq!(
        w.ints("SELECT CAST(sum(confirmed + 10 * handled) AS BIGINT) FROM outbox_activity").await,
        [33]
    );

    let mut killed = w.spawn_relay(&w.url);
    until("it is listed", async || w.outbox.relays().await.unwrap().len() == 1).await;
    killed.kill().await.unwrap();
    until("its lease ends", async || w.outbox.relays().await.unwrap().is_empty()).await;
}

async fn a_relay_is_ready_while_the_broker_is_down_and_not_once_it_has_stopped<DB: TestDb>(
    w: &World<DB>,
) {
    let link = w.proxy().await;
    link.set(|faults| faults.down = true);
    let relay = w.builder_at(&link.url).start().await.unwrap();
    until("it is down", async || matches!(relay.health().broker, BrokerState::Down(_))).await;
    assert!(relay.health().is_ready() && !relay.health().is_healthy());
    relay.shutdown(PATIENCE).await.unwrap();
    assert!(!relay.health().is_ready());
}
