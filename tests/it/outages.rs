//! An outage costs no attempts.

use lapin_outbox::{Broker, BrokerState, Outcome, ReliablePublisher};

use crate::support::*;

on_both!(
    a_broker_that_is_down_for_ten_retry_schedules_costs_no_attempt,
    a_cut_connection_duplicates_at_most_one_window,
    swallowed_bytes_are_noticed_within_30_seconds,
    withheld_confirms_are_noticed_within_30_seconds,
    a_silent_peer_is_noticed_within_30_seconds,
    a_refused_connection_is_explained_and_leaks_nothing,
    the_next_broker_in_the_list_takes_over,
);

async fn a_broker_that_is_down_for_ten_retry_schedules_costs_no_attempt<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let proxy = w.proxy().await;
    proxy.set(|faults| faults.down = true);
    let publisher = w.builder_at(&proxy.url).retry_policy(quick_retries(3)).start().await.unwrap();
    for first in [0, 100, 200] {
        until("it notices", async || matches!(publisher.health().broker, BrokerState::Down(_)))
            .await;
        w.enqueue(w.messages("q", first..first + 99)).await;
        let receipt = publisher.publish(w.message("q", first + 99)).await.unwrap();
        assert_eq!(receipt.wait(ms(10 * 2 * 20)).await, Outcome::Pending(None));
        let stats = w.stats().await;
        assert_eq!((stats.pending, stats.retrying, stats.dead), (100, 0, 0));
        assert!(publisher.health().running && !publisher.health().is_healthy());

        proxy.heal();
        w.drained().await;
        proxy.set(|faults| faults.down = true);
    }
    assert_each_once(&w.take_ids("q").await, &numbered(0..300));
}

async fn a_cut_connection_duplicates_at_most_one_window<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let proxy = w.proxy().await;
    proxy.set(|faults| faults.withhold = Some(""));
    w.enqueue(w.messages("q", 0..1000)).await;
    let builder = w.builder_at(&proxy.url).window(100, 1 << 20).retry_policy(quick_retries(1));
    let _publisher = connected(builder).await;
    until("a window is in flight", async || proxy.seen().withheld == 100).await;
    proxy.set(|faults| faults.down = true);
    until("the connection is gone", async || proxy.seen().open_connections == 0).await;
    proxy.heal();
    w.drained().await;
    assert_eq!(duplicates(&w.take_ids("q").await, &numbered(0..1000)), 100);
}

/// With default settings, the relay gives up on what it sent within 30 s, and loses none of it.
async fn notices<DB: TestDb>(w: &World<DB>, fault: fn(&mut Faults)) {
    w.queue("q").await;
    let proxy = w.proxy().await;
    let publisher = connected(w.builder_at(&proxy.url).retry_policy(quick_retries(1))).await;
    publisher.publish(w.message("q", 0)).await.unwrap();
    w.drained().await;
    proxy.set(fault);
    publisher.publish_all(w.messages("q", 1..100)).await.unwrap();
    until("it notices", async || {
        let health = publisher.health();
        health.broker != BrokerState::Connected || !health.held_back.is_empty()
    })
    .await;
    assert_eq!((publisher.health().confirmed, w.stats().await.pending), (1, 99));
    proxy.heal();
    w.drained().await;
    assert!(duplicates(&w.take_ids("q").await, &numbered(0..100)) <= 2 * 99);
    until("no connection is left over", async || proxy.seen().open_connections == 1).await;
}

async fn swallowed_bytes_are_noticed_within_30_seconds<DB: TestDb>(w: &World<DB>) {
    notices(w, |faults| faults.swallow = true).await;
}

async fn withheld_confirms_are_noticed_within_30_seconds<DB: TestDb>(w: &World<DB>) {
    notices(w, |faults| faults.withhold = Some("")).await;
}

async fn a_silent_peer_is_noticed_within_30_seconds<DB: TestDb>(w: &World<DB>) {
    notices(w, |faults| faults.silent = true).await;
}

/// A loopback port that is ours, and where nothing listens.
fn closed_port() -> (tokio::net::TcpSocket, String) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("amqp://{}", socket.local_addr().unwrap());
    (socket, url)
}

async fn a_refused_connection_is_explained_and_leaks_nothing<DB: TestDb>(w: &World<DB>) {
    let (proxy, (_port, closed)) = (w.proxy().await, closed_port());
    let mut wrong: [lapin::uri::AMQPUri; 2] =
        [proxy.url.parse().unwrap(), proxy.url.parse().unwrap()];
    (wrong[0].authority.userinfo.password, wrong[1].vhost) = ("wrong".into(), "nowhere".into());
    let [password, vhost] = wrong.map(|uri| uri.to_string());
    // The unknown virtual host comes first, before the outbox has recorded one.
    for (url, cause) in
        [(vhost, "vhost nowhere not found"), (password, "Login was refused"), (closed, "refused")]
    {
        let publisher = w.builder_at(&url).start().await.unwrap();
        until("it fails", async || matches!(publisher.health().broker, BrokerState::Down(_))).await;
        assert!(publisher.health().broker.to_string().contains(cause), "{publisher:?}");
        publisher.shutdown(PATIENCE).await.unwrap();

        if cause.contains("vhost") {
            // The URLs of a list must agree on the virtual host.
            assert!(Broker::urls([&url, &proxy.url]).is_err());
            continue;
        }
        // It tries each URL of a list at once, so 100 tries take no backoff. The last one works.
        let good = w.proxy().await;
        good.set(|faults| faults.down = true);
        let relay = w.spawn_relay(&(format!("{url} ").repeat(100) + &good.url));
        until("it has been round twice", async || good.seen().connections >= 2).await;
        good.heal();
        until("it fails over", async || good.seen().channels > 0).await;
        let few = |(threads, sockets)| threads < 16 + 2 * cores() && sockets < 16;
        until("little is left", async || few(threads_and_sockets(relay.id().unwrap()))).await;
        signal(&relay, "TERM").await;
        let log = finish(relay, b"").await.err;
        assert!(log.contains(cause) && log.lines().count() < 10, "{log}");
    }
}

fn cores() -> u64 {
    std::thread::available_parallelism().unwrap().get() as u64
}

async fn the_next_broker_in_the_list_takes_over<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let nodes = [w.proxy().await, w.proxy().await];
    let broker = Broker::urls(nodes.iter().map(|node| &node.url)).unwrap();
    let publisher = connected(ReliablePublisher::builder(w.outbox.clone(), broker)).await;
    for round in 0..4 {
        nodes[(round + 1) % 2].heal();
        nodes[round % 2].set(|faults| faults.down = true);
        let receipt = publisher.publish(w.message("q", round)).await.unwrap();
        assert_eq!(receipt.wait(PATIENCE).await, Outcome::Confirmed);
    }
    duplicates(&w.take_ids("q").await, &numbered(0..4));
}
