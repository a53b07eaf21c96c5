//! Metrics and traces.

use lapin_outbox::{Consumer, Filter, Message};
use opentelemetry::trace::{SpanKind, Status, TraceContextExt, TracerProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use tracing::Instrument;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::layer::SubscriberExt;

use crate::support::*;

on_both!(the_relay_serves_its_metrics_and_stays_alive_through_an_outage);

/// The value of the series that begins so, after its prefix.
fn value(metrics: &str, series: &str) -> Option<f64> {
    let line =
        metrics.lines().find_map(|line| line.strip_prefix("lapin_outbox_")?.strip_prefix(series));
    line?.rsplit(' ').next()?.parse().ok()
}

async fn the_relay_serves_its_metrics_and_stays_alive_through_an_outage<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let (proxy, args) =
        (w.proxy().await, ["relay", "--max-attempts=1", "--metrics-addr=127.0.0.1:0"]);
    let mut relay = command(&w.database_url, &proxy.url).args(args).spawn().unwrap();
    let url = announced(relay.stderr.take().unwrap(), "metrics are at ").await;
    let shows = async |expected: &[(&str, f64)]| {
        until(&format!("it shows {expected:?}"), async || {
            let metrics = http(&url, &[]).await.1;
            expected.iter().all(|(series, wanted)| value(&metrics, series) == Some(*wanted))
        })
        .await;
    };
    let unroutable = r#"dead_lettered_total{outbox="outbox",reason="unroutable"}"#;
    shows(&[(unroutable, 0.0)]).await;
    w.enqueue(w.messages("q", 0..10)).await;
    w.enqueue((0..3).map(|n| w.message("typo", n).with_ordering_key("key"))).await;
    let counts =
        [("confirmed_total", 10.0), ("confirm_duration_seconds_count", 10.0), (unroutable, 1.0)];
    shows(&counts).await;
    shows(&[("pending_messages", 2.0), ("parked_messages", 2.0), ("dead_letters{", 1.0)]).await;
    let metrics = http(&url, &[]).await.1;
    assert!(value(&metrics, "oldest_pending_seconds") > Some(0.0) && !metrics.contains("typo"));

    proxy.set(|faults| faults.down = true);
    shows(&[(r#"broker_state{outbox="outbox",state="down"}"#, 1.0), ("database_up", 1.0)]).await;
    let (status, health) = http(&url.replace("metrics", "healthz"), &[]).await;
    assert!(
        status == 200
            && health.contains(r#""broker":"down: "#)
            && health.contains(r#""healthy":false"#)
    );
}

/// On one thread, where a subscriber and a recorder can be this test's alone.
#[tokio::test]
async fn a_trace_follows_its_message_through_delay_retry_and_replay_and_outcomes_are_counted() {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry().with(layer));
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _recorder = metrics::set_default_local_recorder(&recorder);

    let w = World::<sqlx::Postgres>::new().await;
    w.queue("q").await;
    w.queue("next").await;
    let (outbox, exchange) = (w.outbox.clone(), w.name.clone());
    let publisher = w.start().await;
    let builder = Consumer::builder(publisher.clone(), w.named("q")).retry_policy(quick_retries(2));
    let consumer = builder.start(move |tx, delivery| {
        let (outbox, next) = (outbox.clone(), Message::new(&exchange, "next", ""));
        Box::pin(async move {
            outbox.enqueue(tx, next).await?;
            if delivery.routing_key() == "q" { Err("not yet".into()) } else { Ok(()) }
        })
    });
    let consumer = consumer.await.unwrap();
    let request = tracing::info_span!("request");
    let trace = request.context().span().span_context().trace_id();
    w.enqueue([w.message("q", 1).with_delay(ms(50))]).instrument(request.clone()).await;
    until("it dies", async || consumer.health().dead_lettered == 1).await;
    w.bind("q", &w.name, "mended").await;
    w.outbox.dead_letters().replay_to(Filter::all(), &*w.name, "mended").await.unwrap();
    until("it is handled", async || consumer.health().handled == 1).await;
    consumer.shutdown(PATIENCE).await.unwrap();
    w.enqueue([w.message("next", "outside any trace")]).await;
    w.enqueue_by_statement(w.message("next", "through another driver")).instrument(request).await;
    w.drained().await;

    let spans = exporter.get_finished_spans().unwrap();
    let of = |kind| {
        spans
            .iter()
            .filter(move |span| span.span_kind == kind && span.span_context.trace_id() == trace)
    };
    let attribute = |span: &SpanData, name: &str| {
        span.attributes.iter().find(|one| one.key.as_str() == name).unwrap().value.to_string()
    };
    let created = of(SpanKind::Producer).next().unwrap();
    assert_eq!(
        (&*created.name, &*attribute(created, "messaging.message.id")),
        (&*format!("create {}:q", w.name), "1")
    );
    assert_eq!(attribute(created, "messaging.destination.name"), format!("{}:q", w.name));
    let first_attempt = of(SpanKind::Consumer).next().unwrap();
    let destination = format!("{}:q:{}", w.name, w.named("q"));
    assert_eq!(attribute(first_attempt, "messaging.destination.name"), destination);
    assert_eq!(first_attempt.name, format!("process {destination}"));
    let processed: Vec<_> = of(SpanKind::Consumer).collect();
    let failed: Vec<_> =
        processed.iter().map(|span| span.status == Status::error("not yet")).collect();
    assert_eq!(failed, [true, true, false]);
    for span in processed {
        assert_eq!((span.parent_span_id, span.links.len()), (created.span_context.span_id(), 1));
        assert_eq!(
            attribute(span, "messaging.operation.type") + &attribute(span, "messaging.system"),
            "processrabbitmq"
        );
    }
    let next = w.take("next").await;
    let headers = next.iter().filter_map(|delivery| delivery.properties.headers().as_ref());
    let in_trace = headers.filter(|headers| {
        headers.inner()["traceparent"]
            .as_long_string()
            .unwrap()
            .to_string()
            .contains(&trace.to_string())
    });
    assert_eq!((next.len(), in_trace.count()), (3, 2));

    let metrics = recorder.handle().render();
    for outcome in ["handled", "retried", "dead_lettered"] {
        let series = format!(
            r#"consumed_total{{outbox="outbox",queue="{}",outcome="{outcome}"}}"#,
            w.named("q")
        );
        assert_eq!(value(&metrics, &series), Some(1.0), "{metrics}");
    }
    assert_eq!(value(&metrics, "consumer_up"), Some(0.0));
    w.destroy().await;
}
