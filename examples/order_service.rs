//! An order service on axum and Postgres, with liveness and readiness routes, the dashboard and graceful shutdown:
//!
//!     scripts/with-services cargo run --features dashboard --example order_service
//!     curl localhost:3000/orders --json '{"item": "book"}'
//!
//! With `DASHBOARD_PASSWORD` set, it serves the dashboard at `/admin/outbox`.
//!
//! Its outbox is named `example`, so give the `lapin-outbox` command `--name example`.

use std::time::Duration;

use anyhow::{Context, Result};
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use lapin_outbox::dashboard::{self, Access};
use lapin_outbox::sqlx::{self, PgPool, Postgres};
use lapin_outbox::{Broker, Exchange, Message, Outbox, Queue, ReliablePublisher, Topology};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

const EXCHANGE: &str = "example.orders";

type Publisher = ReliablePublisher<Postgres>;

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().with_env_filter("info,lapin=off,sqlx=warn,lapin_outbox=info").init();
    let setting = |name| std::env::var(name).context(format!("set {name}"));
    let pool = PgPool::connect(&setting("DATABASE_URL")?).await?;
    let create = "CREATE TABLE IF NOT EXISTS example_orders (id BIGSERIAL PRIMARY KEY, item TEXT)";
    sqlx::query(create).execute(&pool).await?;
    let outbox = Outbox::new(pool).with_name("example")?;
    outbox.migrate().await?;

    let topology = Topology::new()
        .exchange(Exchange::topic(EXCHANGE))
        .queue(Queue::new("example.billing").bind(EXCHANGE, "order.*").with_dead_letter_queue());
    let publisher = ReliablePublisher::builder(outbox.clone(), Broker::url(setting("AMQP_URL")?)?)
        .topology(topology)
        .start()
        .await?;

    let mut app = Router::new()
        .route("/orders", post(place_order))
        .route("/healthz", get(health))
        .route("/readyz", get(readiness));
    if let Ok(password) = setting("DASHBOARD_PASSWORD") {
        app = app.nest("/admin/outbox", dashboard::router(outbox, Access::password(password)?));
    }
    let app = app.with_state(publisher.clone());
    let port = setting("PORT").unwrap_or("3000".into());
    let listener = TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    let mut terminate = signal(SignalKind::terminate())?;
    let stop = async move {
        tokio::select! {
            _ = tokio::signal::ctrl_c() => {}
            _ = terminate.recv() => {}
        }
    };
    println!("listening on http://{}", listener.local_addr()?);

    // Requests finish first, and then the relay.
    axum::serve(listener, app).with_graceful_shutdown(stop).await?;
    println!("stopped: {:?}", publisher.shutdown(Duration::from_secs(10)).await?);
    Ok(())
}

#[derive(serde::Deserialize)]
struct NewOrder {
    item: String,
}

async fn place_order(
    State(publisher): State<Publisher>,
    Json(NewOrder { item }): Json<NewOrder>,
) -> Result<(StatusCode, Json<Value>), Failed> {
    let outbox = publisher.outbox();
    let mut tx = outbox.begin().await?;
    let insert = sqlx::query_scalar("INSERT INTO example_orders (item) VALUES ($1) RETURNING id");
    let id: i64 = insert.bind(&item).fetch_one(&mut *tx).await?;
    let order = json!({"id": id, "item": item});
    let placed = Message::json(EXCHANGE, "order.placed", &order)?;
    outbox.enqueue(&mut tx, placed.with_ordering_key(format!("order-{id}"))).await?;
    tx.commit().await?;
    Ok((StatusCode::CREATED, Json(order)))
}

/// Orders are still taken while the broker is down, so that is no reason for a restart.
async fn health(State(publisher): State<Publisher>) -> (StatusCode, Json<Value>) {
    let health = publisher.health();
    let status = if health.running { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, Json(json!({"broker": health.broker.to_string(), "confirmed": health.confirmed})))
}

/// Takes this replica out of the load balancer while it cannot store an order.
async fn readiness(State(publisher): State<Publisher>) -> StatusCode {
    if publisher.health().is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

struct Failed(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Failed {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failed {
    fn into_response(self) -> Response {
        tracing::error!("{:#}", self.0);
        StatusCode::INTERNAL_SERVER_ERROR.into_response()
    }
}
