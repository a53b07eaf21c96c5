//! `lapin-outbox enqueue`: streams JSON Lines into one transaction.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use lapin_outbox::{Database, Error, Message, Outbox};
use tokio::sync::mpsc;

use crate::line::Parsed;
use crate::output::{Output, count, progress};

/// A batch ends at the first of these limits. This many rows make the cost of a statement small.
const BATCH_LINES: usize = 2000;
/// Bounds the memory for bodies: three batches can be held at once.
const BATCH_BYTES: usize = 2 << 20;
/// Headers have a limit of their own, since parsed they can take a hundred times their JSON.
const BATCH_HEADER_BYTES: usize = 256 << 10;

/// Messages, each with its line number.
type Batch = (Vec<u64>, Vec<Message>);

pub async fn run<DB: Database>(
    outbox: Outbox<DB>,
    file: &Path,
    max_body: usize,
    out: Output,
) -> Result<()> {
    let (input, length) = crate::input::open(file)?;
    let bar = progress(length, "{bytes} read");
    let input = bar.wrap_read(input);
    let outcome = store(outbox, input, max_body).await;
    bar.finish_and_clear();
    let (stored, duplicates) = outcome?;
    let skipped = (duplicates > 0).then(|| format!(", skipped {}", count(duplicates, "duplicate")));
    let text = format!("enqueued {}{}", count(stored, "message"), skipped.unwrap_or_default());
    Ok(out.say(text, serde_json::json!({"enqueued": stored, "duplicates": duplicates}))?)
}

/// Returns how many messages were stored, and how many were duplicates.
async fn store<DB: Database>(
    outbox: Outbox<DB>,
    input: impl Read + Send + 'static,
    max_body: usize,
) -> Result<(u64, u64)> {
    // JSON can take six bytes to write one.
    let longest_line = max_body.saturating_mul(6).saturating_add(1 << 20);
    let mut lines = Lines {
        input: BufReader::with_capacity(1 << 16, input),
        ended: false,
        number: 0,
        longest_line,
    };
    // Parsing overlaps with storing. The last batch is an empty one, or an error.
    let (sender, mut batches) = mpsc::channel(1);
    std::thread::spawn(move || while sender.blocking_send(lines.next_batch()).is_ok() {});
    let mut next = async || batches.recv().await.context("the reader stopped")?;

    let outbox = outbox.with_max_body_size(max_body);
    // SQLite's write lock is not taken until there is something to write.
    let (mut numbers, mut messages) = next().await?;
    let mut tx = outbox.begin().await?;
    let (mut stored, mut duplicates) = (0, 0);
    loop {
        let enqueued =
            outbox.enqueue_all(&mut tx, messages).await.map_err(|error| match error {
                Error::InvalidMessage { index, cause, .. } => {
                    anyhow!("line {}: {cause}", numbers[index])
                }
                error => error.into(),
            })?;
        for one in enqueued {
            *if one.is_duplicate() { &mut duplicates } else { &mut stored } += 1;
        }
        (numbers, messages) = next().await?;
        if messages.is_empty() {
            break;
        }
    }
    tx.commit().await.map_err(Error::from)?;
    Ok((stored, duplicates))
}

struct Lines<R> {
    input: R,
    /// A terminal would go on after its end of input.
    ended: bool,
    number: u64,
    longest_line: usize,
}

impl<R: BufRead> Lines<R> {
    fn next_batch(&mut self) -> Result<Batch> {
        let (mut batch, mut bytes, mut line) = (Batch::default(), 0, Vec::new());
        let mut header_bytes = 0;
        while !self.ended
            && batch.0.len() < BATCH_LINES
            && bytes < BATCH_BYTES
            && header_bytes < BATCH_HEADER_BYTES
        {
            line.clear();
            self.number += 1;
            let mut limited = self.input.by_ref().take(self.longest_line as u64);
            limited.read_until(b'\n', &mut line).context("cannot read the input")?;
            self.ended = !line.ends_with(b"\n");
            if let Some(parsed) =
                self.parse(&line).with_context(|| format!("line {}", self.number))?
            {
                batch.0.push(self.number);
                batch.1.push(parsed.message);
                header_bytes += parsed.header_bytes;
                bytes += line.len();
            }
        }
        Ok(batch)
    }

    fn parse(&self, line: &[u8]) -> Result<Option<Parsed>> {
        let limit = self.longest_line;
        ensure!(line.len() < limit, "it is over {limit} bytes; write one message a line");
        let text = str::from_utf8(line).ok().context("it is not UTF-8; save the file as UTF-8")?;
        let text = text.trim_start_matches('\u{feff}').trim_end();
        (!text.is_empty()).then(|| crate::line::parse(text)).transpose()
    }
}
