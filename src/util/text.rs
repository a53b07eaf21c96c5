//! Makes text from outside fit to store and to log.

use std::any::Any;
use std::fmt::Display;

const LONGEST_DETAIL: usize = 1024;

/// At most the first `limit` bytes of `text`.
pub(crate) fn cut(text: &str, limit: usize) -> &str {
    &text[..text.floor_char_boundary(limit)]
}

/// One bounded line with no control characters: Postgres cannot store NUL, and terminals obey
/// escapes.
pub(crate) fn clean(text: impl Display) -> String {
    cut(&text.to_string(), LONGEST_DETAIL).replace(char::is_control, " ")
}

/// What a caught panic said.
pub(crate) fn panic_message(panic: &(dyn Any + Send)) -> String {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let said = formatted.or_else(|| panic.downcast_ref::<&str>().copied());
    clean(format_args!("panicked: {}", said.unwrap_or("no message")))
}
