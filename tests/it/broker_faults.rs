//! Real alarms, crashes and clusters, on brokers of the tests' own.

use futures_util::future::join_all;
use lapin_outbox::{Broker, BrokerState, Outcome, ReliablePublisher};

use crate::support::*;

on_both!(
    #[ignore = "needs a server of its own"]
    an_alarm_is_waited_out_with_no_duplicate_and_shutdown_still_ends_on_time,
    #[ignore = "needs a server of its own"]
    a_broker_that_stops_or_crashes_costs_no_attempt,
    #[ignore = "needs servers of its own"]
    a_cluster_that_loses_nodes_and_its_majority_loses_no_message,
);

async fn an_alarm_is_waited_out_with_no_duplicate_and_shutdown_still_ends_on_time<DB: TestDb>(
    w: &World<DB>,
) {
    let server = Server::new("rabbitmq");
    let w = &w.elsewhere(&w.database_url, &server.start().await).await;
    w.queue("q").await;
    let proxy = w.proxy().await;
    let builder =
        w.builder_at(&format!("{}?heartbeat=2", proxy.url)).retry_policy(quick_retries(1));
    let publisher = connected(builder.confirm_timeout(ms(1000)).lease(ms(2000))).await;
    let block = async |resource, ids| {
        server.alarm(resource, true).await;
        let alarms = async || server.ctl("eval rabbit_alarm:get_alarms().").await != "[]";
        until("the alarm is raised", alarms).await;
        publisher.publish_all(w.messages("q", ids)).await.unwrap();
        let says_so = |state| matches!(state, BrokerState::Blocked(why) if why.contains(resource));
        until("health says so", async || says_so(publisher.health().broker)).await;
    };
    for (resource, first) in [("memory", 0), ("disk", 1000)] {
        block(resource, first..first + 500).await;
        w.enqueue(w.messages("q", first + 500..first + 1000)).await;
        // lapin has one thread for each connection.
        throughout(ms(12_000), "it just waits", async || proxy.seen().connections == 1).await;
        server.alarm(resource, false).await;
        w.drained().await;
        assert_each_once(&w.take_ids("q").await, &numbered(first..first + 1000));
    }

    block("memory", 0..100).await;
    let report = publisher.shutdown(ms(2000)).await.unwrap();
    assert_eq!(report.unsettled, 0, "{report:?}");
    until("it has hung up", async || proxy.seen().open_connections == 0).await;
    server.alarm("memory", false).await;
    w.cli("relay --until-empty").await.ok();
    duplicates(&w.take_ids("q").await, &numbered(0..100));
}

async fn a_broker_that_stops_or_crashes_costs_no_attempt<DB: TestDb>(w: &World<DB>) {
    let server = Server::new("rabbitmq");
    let url = server.start().await;
    w.elsewhere(&w.database_url, &url).await.quorum_queue("q").await;
    let publisher = connected(w.builder_at(&url).retry_policy(quick_retries(3))).await;
    for (crash, first) in [(false, 0), (true, 20_000)] {
        w.enqueue(w.messages("q", first..first + 19_999)).await;
        until("some are through", async || publisher.health().confirmed > first as u64).await;
        if crash {
            server.kill().await
        } else {
            server.stop().await
        }
        until("it notices", async || matches!(publisher.health().broker, BrokerState::Down(_)))
            .await;
        let receipt = publisher.publish(w.message("q", first + 19_999)).await.unwrap();
        server.start().await;
        assert_eq!(receipt.wait(PATIENCE).await, Outcome::Confirmed);
        w.drained().await;
    }
    let arrived = w.elsewhere(&w.database_url, &url).await.take_ids("q").await;
    assert!(duplicates(&arrived, &numbered(0..40_000)) <= 2 * 4096);
}

async fn a_cluster_that_loses_nodes_and_its_majority_loses_no_message<DB: TestDb>(w: &World<DB>) {
    let mut nodes = [(); 3].map(|()| Server::new("rabbitmq"));
    let first = nodes[0].dir.clone();
    let mut urls = vec![nodes[0].start().await];
    nodes[1..].iter_mut().for_each(|node| node.cluster = Some(first.clone()));
    urls.extend(join_all(nodes[1..].iter().map(Server::start)).await);
    for node in &nodes[1..] {
        for step in ["stop_app", &format!("join_cluster {}", nodes[0].node()), "start_app"] {
            node.ctl(step).await;
        }
    }
    // The leader is on the node where the queue is declared; the relay connects to the first.
    w.elsewhere(&w.database_url, &urls[1]).await.quorum_queue("q").await;
    let builder = ReliablePublisher::builder(w.outbox.clone(), Broker::urls(&urls).unwrap());
    let publisher = connected(builder).await;

    let mut sent = 0;
    let mut kill_in_mid_stream = async |victims: &[&Server]| {
        w.enqueue(w.messages("q", sent..sent + 10_000)).await;
        until("some are through", async || publisher.health().confirmed > sent as u64).await;
        join_all(victims.iter().map(|node| node.kill())).await;
        w.enqueue(w.messages("q", sent + 10_000..sent + 11_000)).await;
        sent += 11_000;
    };
    for victim in &nodes[..2] {
        kill_in_mid_stream(&[victim]).await;
        w.drained().await;
        victim.start().await;
    }
    kill_in_mid_stream(&[&nodes[0], &nodes[2]]).await;
    throughout(ms(5000), "a minority confirms nothing", async || w.stats().await.pending >= 1000)
        .await;
    tokio::join!(nodes[0].start(), nodes[2].start());
    within(PATIENCE * 3, "it drains", async || w.stats().await.pending == 0).await;
    duplicates(
        &w.elsewhere(&w.database_url, &urls[1]).await.take_ids("q").await,
        &numbered(0..sent),
    );
}
