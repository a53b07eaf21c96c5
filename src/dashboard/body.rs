//! A body as people read it: indented JSON, text, or hex.

use std::fmt::Write;

use serde::de::IgnoredAny;

const LONGEST_TEXT: usize = 256 << 10;
const LONGEST_HEX: usize = 16 << 10;
/// Deeper levels are indented no further, so that the text grows no faster than the body.
const DEEPEST: usize = 16;

fn is_binary(c: char) -> bool {
    c.is_control() && !c.is_ascii_whitespace()
}

/// `body` as text, if a form can hold it.
pub(super) fn editable(body: &[u8]) -> Option<&str> {
    str::from_utf8(body).ok().filter(|text| text.len() <= LONGEST_TEXT && !text.contains(is_binary))
}

/// What was typed in place of `original`. A browser sends every line's end as CRLF.
pub(super) fn edited(typed: &str, original: &[u8]) -> Vec<u8> {
    if original.contains(&b'\r') { typed.into() } else { typed.replace("\r\n", "\n").into() }
}

/// The beginning of `body`, with `…` at the end if there is more.
pub(super) fn readable(body: &[u8]) -> String {
    let text = str::from_utf8(body).ok().map(|text| crate::util::text::cut(text, LONGEST_TEXT));
    let (shown, length) = match text.filter(|text| !text.contains(is_binary)) {
        Some(json) if serde_json::from_str::<IgnoredAny>(json).is_ok() => {
            (indented(json), json.len())
        }
        Some(text) => (text.to_owned(), text.len()),
        None => (hex(&body[..body.len().min(LONGEST_HEX)]), LONGEST_HEX),
    };
    if length < body.len() { shown + "…" } else { shown }
}

/// Changes only the white space. Parsing it would round big numbers and reorder keys.
fn indented(json: &str) -> String {
    let (mut out, mut depth, mut in_string, mut escaped) = (String::new(), 0_usize, false, false);
    let mut last = ' ';
    for c in json.chars() {
        if in_string {
            (in_string, escaped) = (escaped || c != '"', !escaped && c == '\\');
        } else if c.is_whitespace() {
            continue;
        } else {
            let (opened, closes) = (matches!(last, '{' | '['), matches!(c, '}' | ']'));
            depth = depth + usize::from(opened) - usize::from(closes);
            if opened != closes || last == ',' {
                let _ = write!(out, "\n{:1$}", "", depth.min(DEEPEST) * 2);
            } else if last == ':' {
                out.push(' ');
            }
            (in_string, last) = (c == '"', c);
        }
        out.push(c);
    }
    out
}

fn hex(bytes: &[u8]) -> String {
    let lines = bytes.chunks(16).enumerate().map(|(line, bytes)| {
        let digits: String = bytes.iter().map(|byte| format!("{byte:02x} ")).collect();
        let letter = |byte: &u8| if (32..127).contains(byte) { char::from(*byte) } else { '.' };
        format!("{:06x}  {digits:48} {}\n", line * 16, bytes.iter().map(letter).collect::<String>())
    });
    lines.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_is_indented_and_otherwise_left_as_it_is() {
        let json = r#"{"z":[1.10, 123456789012345678901234567890],"a" : {},"s":"{\\\", ]"}"#;
        let expected = "{\n  \"z\": [\n    1.10,\n    123456789012345678901234567890\n  ],\n  \
                        \"a\": {},\n  \"s\": \"{\\\\\\\", ]\"\n}";
        assert_eq!(readable(json.as_bytes()), expected);
    }

    #[test]
    fn what_is_not_text_is_hex_and_what_is_long_is_cut() {
        assert!(readable(b"\xff\0A").starts_with("000000  ff 00 41 "));
        assert!(
            readable(&[0; 1 << 20]).ends_with('…') && readable(&[b'a'; 1 << 20]).ends_with('…')
        );
        assert_eq!(readable(b"{not json"), "{not json");
    }
}
