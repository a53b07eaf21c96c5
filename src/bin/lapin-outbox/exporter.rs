//! `/metrics`, `/healthz` and `/readyz`, for `lapin-outbox relay`.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use lapin_outbox::{Database, Health, ReliablePublisher};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;

const SECONDS: &[f64] = &[0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];

pub struct Exporter {
    listener: TcpListener,
    recorder: PrometheusHandle,
}

impl Exporter {
    pub async fn bind(address: SocketAddr) -> Result<Self> {
        let listener = crate::open::listen(address).await?;
        tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
        let recorder = PrometheusBuilder::new().set_buckets(SECONDS)?.install_recorder()?;
        Ok(Self { listener, recorder })
    }

    /// In the background, until the process ends.
    pub fn serve<DB: Database>(self, publisher: ReliablePublisher<DB>) {
        let Self { listener, recorder } = self;
        let upkeep = recorder.clone();
        // Otherwise each confirm's time would be kept until somebody scrapes.
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                upkeep.run_upkeep();
            }
        });
        let metrics = async move || {
            ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], recorder.render())
        };
        let check = |passes: fn(&Health) -> bool| {
            let publisher = publisher.clone();
            get(async move || report(&publisher.health(), passes))
        };
        let routes = Router::new()
            .route("/metrics", get(metrics))
            .route("/healthz", check(|health| health.running))
            .route("/readyz", check(Health::is_ready));
        tokio::spawn(axum::serve(listener, routes).into_future());
    }
}

/// An outage of the broker shows in the body, but not in the status.
fn report(health: &Health, passes: fn(&Health) -> bool) -> impl IntoResponse + use<> {
    let body = serde_json::json!({
        "running": health.running,
        "healthy": health.is_healthy(),
        "broker": health.broker.to_string(),
        "database_error": health.database_error,
        "wrong_virtual_host": health.wrong_virtual_host,
        "undeclared": health.undeclared,
        "held_back": health.held_back.len(),
    });
    let status = if passes(health) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, [(header::CONTENT_TYPE, "application/json")], format!("{body}\n"))
}
