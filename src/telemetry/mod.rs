//! Logs, metrics and traces. Without their features, metrics and traces do nothing.

pub(crate) mod database;
pub(crate) mod events;
pub(crate) mod gauges;
pub(crate) mod log;
pub(crate) mod meter;
#[cfg(feature = "opentelemetry")]
pub(crate) mod trace;

#[cfg(not(feature = "opentelemetry"))]
pub(crate) mod trace {
    use crate::message::Message;
    use crate::model::delivery::Delivery;

    pub(crate) fn creating() -> impl Fn(Message) -> Message {
        std::convert::identity
    }

    pub(crate) fn processing<F: Future>(_: &str, _: &[Delivery], work: F) -> F {
        work
    }

    pub(crate) fn failed(_: crate::model::failure::Reason, _: &crate::error::HandlerError) {}
}
