//! Carries the W3C trace context in a message's headers, from `enqueue` to the consumer.
//!
//! The headers are stored with the message, so delays, retries and replays keep them.

use std::collections::HashMap;

use opentelemetry::Context;
use opentelemetry::context::FutureExt;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Status, TraceContextExt};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::error::HandlerError;
use crate::message::Message;
use crate::model::delivery::Delivery;
use crate::model::failure::Reason;

const HEADERS: [&str; 2] = ["traceparent", "tracestate"];

/// A span by OpenTelemetry's messaging conventions, for a `Message` or a `Delivery`.
macro_rules! messaging_span {
    ($operation:literal, $kind:literal, $destination:ident, $message:expr, $($more:tt)*) => {
        tracing::info_span!(
            parent: None,
            $operation,
            otel.name = format!("{} {}", $operation, $destination.escape_debug()),
            otel.kind = $kind,
            messaging.system = "rabbitmq",
            messaging.operation.name = $operation,
            "messaging.operation.type" = $operation,
            messaging.destination.name = $destination.as_str(),
            messaging.rabbitmq.destination.routing_key =
                Some($message.routing_key()).filter(|key| !key.is_empty()),
            messaging.message.id = $message.id(),
            messaging.message.body.size = $message.body().len() as i64,
            $($more)*
        )
    };
}

/// `EXCHANGE:ROUTING_KEY`, and `:QUEUE` for a consumer, as the conventions for RabbitMQ have it:
/// without the empty parts, and without a queue that has the routing key as its name.
fn destination_name(exchange: &str, routing_key: &str, queue: Option<&str>) -> String {
    let queue = queue.filter(|queue| *queue != routing_key).unwrap_or_default();
    let parts: Vec<_> =
        [exchange, routing_key, queue].into_iter().filter(|part| !part.is_empty()).collect();
    if parts.is_empty() { "amq.default".to_owned() } else { parts.join(":") }
}

fn is_valid(context: &Context) -> bool {
    context.span().span_context().is_valid()
}

/// Gives each message a span under the current one, and that span's context as its headers. It
/// leaves alone one that has a context already, and all of them outside a trace.
pub(crate) fn creating() -> impl Fn(Message) -> Message {
    let current = [Span::current().context(), Context::current()].into_iter().find(is_valid);
    move |message| {
        let current = current.as_ref().filter(|_| message.header(HEADERS[0]).is_none());
        let Some(current) = current else { return message };
        let destination = destination_name(message.exchange(), message.routing_key(), None);
        let span = messaging_span!("create", "producer", destination, message,);
        // That fails if the application filters this crate's spans out.
        let own = span.set_parent(current.clone()).ok().map(|()| span.context()).filter(is_valid);
        let mut headers = HashMap::new();
        // Not the global propagator, which by default carries nothing.
        TraceContextPropagator::new().inject_context(own.as_ref().unwrap_or(current), &mut headers);
        let headers = headers.into_iter().filter(|(_, value)| !value.is_empty());
        headers.fold(message, |message, (name, value)| message.with_header(name, value))
    }
}

/// The context that `delivery` was created in.
fn creation(delivery: &Delivery) -> Context {
    let header = |name: &str| Some((name.to_owned(), delivery.header_text(name)?.to_owned()));
    let headers: HashMap<_, _> = HEADERS.into_iter().filter_map(header).collect();
    TraceContextPropagator::new().extract_with_context(&Context::new(), &headers)
}

/// Runs `work` in a span that continues the first message's trace, or else begins one. The span is
/// linked to every message's.
pub(crate) fn processing<F: Future>(
    queue: &str,
    deliveries: &[Delivery],
    work: F,
) -> impl Future<Output = F::Output> + use<F> {
    let (delivery, created) = (&deliveries[0], creation(&deliveries[0]));
    let destination = destination_name(delivery.exchange(), delivery.routing_key(), Some(queue));
    let span = messaging_span!(
        "process",
        "consumer",
        destination,
        delivery,
        messaging.destination.subscription.name = queue
    );
    let _ = span.set_parent(created.clone());
    if !span.is_disabled() {
        deliveries
            .iter()
            .for_each(|one| span.add_link(creation(one).span().span_context().clone()));
    }
    if deliveries.len() > 1 {
        span.set_attribute("messaging.batch.message_count", deliveries.len() as i64);
    }
    work.instrument(span).with_context(created)
}

/// Marks the span of [`processing`].
pub(crate) fn failed(reason: Reason, error: &HandlerError) {
    let span = Span::current();
    span.set_attribute("error.type", reason.as_str());
    span.set_status(Status::error(crate::util::text::clean(error)));
}

#[cfg(test)]
mod tests {
    use super::destination_name;

    #[test]
    fn a_destination_name_leaves_out_empty_and_repeated_parts() {
        assert_eq!(destination_name("", "", None), "amq.default");
        assert_eq!(destination_name("logs", "", None), "logs");
        assert_eq!(destination_name("logs", "", Some("audit")), "logs:audit");
        assert_eq!(destination_name("", "billing", Some("billing")), "billing");
    }
}
