//! Rebuilds an unreadable frame from the parts of it that lapin can parse.

use bytes::BufMut;
use lapin::types::parsing::{parse_field_table, parse_value};

use crate::message::wire;
use crate::util::text;

/// The class and method numbers of `basic.deliver`.
const BASIC_DELIVER: [u8; 4] = [0, 60, 0, 60];

/// How much room a property takes on the wire.
#[derive(Clone, Copy)]
enum Layout {
    ShortString,
    Table,
    Fixed(usize),
}

/// The properties in wire order. Each is announced by one flag, from the highest bit down.
const PROPERTIES: [(&str, Layout); 14] = [
    ("content_type", Layout::ShortString),
    ("content_encoding", Layout::ShortString),
    ("headers", Layout::Table),
    ("delivery_mode", Layout::Fixed(1)),
    ("priority", Layout::Fixed(1)),
    ("correlation_id", Layout::ShortString),
    ("reply_to", Layout::ShortString),
    ("expiration", Layout::ShortString),
    ("message_id", Layout::ShortString),
    ("timestamp", Layout::Fixed(8)),
    ("type", Layout::ShortString),
    ("user_id", Layout::ShortString),
    ("app_id", Layout::ShortString),
    ("cluster_id", Layout::ShortString),
];

/// A `basic.deliver` that has been made readable.
pub(super) struct Deliver {
    pub(super) payload: Vec<u8>,
    pub(super) delivery_tag: u64,
    /// Says what was changed, with the original bytes.
    pub(super) flaw: String,
}

/// Makes the exchange and the routing key UTF-8. Returns `None` for any other method.
pub(super) fn deliver(original: &[u8]) -> Option<Deliver> {
    let mut rest = original.strip_prefix(&BASIC_DELIVER)?;
    let _consumer_tag = take_short(&mut rest)?;
    let delivery_tag = u64::from_be_bytes(rest.split_off(..8)?.try_into().ok()?);
    let _redelivered = rest.split_off_first()?;
    let mut payload = original[..original.len() - rest.len()].to_vec();
    let mut flaws = Vec::new();
    for field in ["exchange", "routing key"] {
        let raw = &take_short(&mut rest)?[1..];
        if str::from_utf8(raw).is_err() {
            let hex: String = raw.iter().map(|byte| format!("{byte:02x}")).collect();
            flaws.push(format!("its {field} is not UTF-8 (in hex, {hex})"));
        }
        let readable = String::from_utf8_lossy(raw);
        let readable = text::cut(&readable, u8::MAX.into());
        payload.put_u8(readable.len() as u8);
        payload.put_slice(readable.as_bytes());
    }
    Some(Deliver { payload, delivery_tag, flaw: flaws.join(", and ") })
}

/// Returns wire properties with only what is readable in `raw`, and the names of the rest.
pub(super) fn properties(mut raw: &[u8]) -> (Vec<u8>, String) {
    let announced = raw.split_off(..2).map_or(0, |flags| u16::from_be_bytes([flags[0], flags[1]]));
    let (mut flags, mut values, mut lost) = (0_u16, Vec::new(), Vec::new());
    for (index, (name, layout)) in PROPERTIES.into_iter().enumerate() {
        let flag: u16 = 0x8000 >> index;
        if announced & flag == 0 {
            continue;
        }
        let value = match layout {
            Layout::ShortString => take_short(&mut raw),
            Layout::Table => take_long(&mut raw),
            Layout::Fixed(size) => raw.split_off(..size),
        };
        let Some(value) = value else { break };
        if wire::decode(&[&flag.to_be_bytes(), value].concat()).is_some() {
            flags |= flag;
            values.put_slice(value);
            continue;
        }
        lost.push(name);
        if let Layout::Table = layout {
            flags |= flag;
            values.extend(readable_headers(&value[4..]));
        }
    }
    let lost = if lost.is_empty() { "properties".to_owned() } else { lost.join(", ") };
    ([&flags.to_be_bytes(), &values[..]].concat(), lost)
}

/// A table of the readable headers among `entries`, such as a stream's offset or `x-death`.
fn readable_headers(mut entries: &[u8]) -> Vec<u8> {
    let table = |entries: &[u8]| [&(entries.len() as u32).to_be_bytes(), entries].concat();
    let readable = std::iter::from_fn(|| take_entry(&mut entries))
        .filter(|entry| parse_field_table(&table(entry)[..]).is_ok());
    table(&readable.collect::<Vec<_>>().concat())
}

/// Takes one name and its value. Returns `None` at a value of unknown type, whose size is unknown.
fn take_entry<'a>(entries: &mut &'a [u8]) -> Option<&'a [u8]> {
    let mut rest = *entries;
    take_short(&mut rest)?;
    if let Some((b'F' | b'A', nested)) = rest.split_first() {
        // A table or an array gives its size, so it can be skipped whatever it holds.
        rest = nested;
        take_long(&mut rest)?;
    } else {
        (rest, _) = parse_value(rest).ok()?;
    }
    entries.split_off(..entries.len() - rest.len())
}

/// Takes a one-byte size and that many bytes, and returns both.
fn take_short<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let size = usize::from(*bytes.first()?);
    bytes.split_off(..1 + size)
}

/// Takes a four-byte size and that many bytes, and returns both.
fn take_long<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let size = u32::from_be_bytes(*bytes.first_chunk()?) as usize;
    bytes.split_off(..size.checked_add(4)?)
}
