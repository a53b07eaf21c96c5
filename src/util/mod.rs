//! Small helpers that know nothing of messages.

pub(crate) mod backoff;
pub(crate) mod hash;
pub(crate) mod millis;
pub(crate) mod task;
pub(crate) mod text;
pub(crate) mod user_code;
