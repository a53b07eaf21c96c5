//! Text for terminals and scripts.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use lapin_outbox::Failure;
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

/// How many messages a table shows.
pub const SHOWN: usize = 100;

/// Escapes what a terminal would obey, the way JSON does, so that JSON stays valid.
pub fn printable(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || reorders(c) {
            safe += &format!("\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe
}

/// RFC 3339, in UTC.
pub fn time(time: SystemTime) -> String {
    jiff::Timestamp::try_from(time).map_or_else(|_| String::new(), |time| format!("{time:.3}"))
}

/// Failures as JSON, with their times as text.
pub fn history(failures: &[Failure]) -> Value {
    let entry = |failure: &Failure| {
        let mut entry = serde_json::json!(failure);
        entry["at"] = time(failure.at).into();
        entry
    };
    failures.iter().map(entry).collect()
}

/// `1 message`, `2 messages`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// An exchange or routing key, which may be empty.
pub fn name(name: &str) -> String {
    if name.is_empty() { "\"\"" } else { name }.to_owned()
}

/// Prints rows in aligned columns.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].width()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    for row in &rows {
        let padded =
            |(cell, width): (&String, usize)| cell.clone() + &" ".repeat(width + 2 - cell.width());
        writeln!(
            io::stdout(),
            "{}",
            row.iter().zip(widths).map(padded).collect::<String>().trim_end()
        )?;
    }
    Ok(())
}

/// A remark for whoever is at the terminal, which is no part of the result.
pub fn hint(text: impl Display) {
    let _ = writeln!(io::stderr(), "note: {}", printable(&text.to_string()));
}

/// Whether results are for people or for scripts.
#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints one result, as a line of `text` or of JSON.
    pub fn say(self, text: impl Display, json: Value) -> io::Result<()> {
        let line = if self.json { json.to_string() } else { text.to_string() };
        writeln!(io::stdout(), "{}", printable(&line))
    }
}

/// A bar on stderr if that is a terminal, which is wiped when dropped. `what` is a template for
/// what stands after it.
pub fn progress(total: Option<u64>, what: &str) -> ProgressBar {
    let shape = if total.is_some() { "{bar:30} {percent:>3}%" } else { "{spinner}" };
    let style =
        ProgressStyle::with_template(&format!("{shape} {what}")).expect("templates are valid");
    ProgressBar::with_draw_target(total, ProgressDrawTarget::stderr()).with_style(style)
}

/// Does `work`, and meanwhile keeps `bar` at what `position` says.
pub async fn following<T>(
    bar: ProgressBar,
    position: impl Fn() -> u64,
    work: impl Future<Output = T>,
) -> T {
    let mut work = std::pin::pin!(work);
    loop {
        match tokio::time::timeout(Duration::from_millis(100), &mut work).await {
            Ok(done) => return done,
            Err(_) => bar.set_position(position()),
        }
    }
}
