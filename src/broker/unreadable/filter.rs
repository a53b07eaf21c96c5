//! Splits the broker's bytes into frames, and replaces the frames that lapin cannot parse. Stops
//! before a delivery for which the [`ByteBudget`] has no room. No I/O.

use std::collections::HashMap;
use std::task::Waker;

use bytes::{Buf, BufMut, BytesMut};
use lapin::protocol::constants::{FRAME_BODY, FRAME_END, FRAME_HEADER, FRAME_METHOD};
use lapin::protocol::{AMQPClass, basic, channel, parse_class};

use super::{Replaced, salvage};
use crate::broker::byte_budget::{Admission, ByteBudget};
use crate::message::wire;
use crate::model::delivery::Unreadable;

/// A frame starts with its type (1 byte), its channel (2) and the size of its payload (4).
const FRAME_PREFIX: usize = 7;
/// A content header starts with its class (2 bytes), its weight (2) and the size of the body (8).
const BEFORE_PROPERTIES: usize = 12;
/// Where the size of the body starts in a content header.
const BODY_SIZE_AT: usize = 4;
/// The payload of a `basic.deliver` starts with its class, 60, and its method, 60.
const BASIC_DELIVER: [u8; 4] = [0, 60, 0, 60];
/// lapin refuses a larger frame from its prefix alone, so there is no point in buffering one.
const LARGEST_FRAME: usize = 16 << 20;

/// The filter for one connection.
pub(super) struct FrameFilter {
    /// The part of the current frame that has arrived and has not been passed on.
    frame: Vec<u8>,
    /// How many more bytes of the current frame to pass on unread. Bodies are never buffered.
    passing: usize,
    /// Whether the bytes that `passing` counts are thrown away instead.
    skipping: bool,
    /// The channel whose deliveries are thrown away. Set only between two of its deliveries.
    discarded_channel: Option<u16>,
    /// By channel, the delivery whose content header comes next.
    deliveries: HashMap<u16, Announced>,
    replaced: Replaced,
    budget: ByteBudget,
}

/// What a `basic.deliver` said.
struct Announced {
    delivery_tag: u64,
    /// What was wrong with its exchange or routing key.
    flaw: Option<String>,
}

impl FrameFilter {
    pub(super) fn new(replaced: Replaced, budget: ByteBudget) -> Self {
        Self {
            frame: Vec::new(),
            passing: 0,
            skipping: false,
            discarded_channel: None,
            deliveries: HashMap::new(),
            replaced,
            budget,
        }
    }

    /// Takes the next bytes from the broker, cut anywhere, and appends what lapin should read.
    ///
    /// On a stall, returns the input that was not taken, and `output` ends with a whole frame. Feed
    /// that input again, even if it is empty, once `waker` is woken.
    pub(super) fn feed<'a>(
        &mut self,
        mut input: &'a [u8],
        output: &mut BytesMut,
        waker: &Waker,
    ) -> Option<&'a [u8]> {
        loop {
            if self.frame_length() == Some(self.frame.len()) {
                match self.admission(waker) {
                    Admission::Pass => self.finish_frame(output),
                    Admission::Stall => return Some(input),
                    Admission::Discard => {
                        self.discarded_channel = Some(self.channel());
                        self.frame.clear();
                    }
                }
            }
            if input.is_empty() {
                return None;
            }
            if self.passing > 0 {
                let (passed, rest) = input.split_at(self.passing.min(input.len()));
                if !self.skipping {
                    output.put_slice(passed);
                }
                (self.passing, input) = (self.passing - passed.len(), rest);
                continue;
            }
            let missing = self.frame_length().unwrap_or(FRAME_PREFIX) - self.frame.len();
            let (taken, rest) = input.split_at(missing.min(input.len()));
            self.frame.extend_from_slice(taken);
            input = rest;

            let Some(length) = self.frame_length() else { continue };
            let kind = self.frame[0];
            self.skipping = matches!(kind, FRAME_HEADER | FRAME_BODY)
                && self.discarded_channel == Some(self.channel());
            if self.skipping
                || !matches!(kind, FRAME_METHOD | FRAME_HEADER)
                || length > LARGEST_FRAME
            {
                self.passing = length - self.frame.len();
                if !self.skipping {
                    output.put_slice(&self.frame);
                }
                self.frame.clear();
            }
        }
    }

    /// What to do with the current frame, which is whole. Only a `basic.deliver` is ever held back.
    fn admission(&self, waker: &Waker) -> Admission {
        if self.frame[0] == FRAME_METHOD && self.frame[FRAME_PREFIX..].starts_with(&BASIC_DELIVER) {
            self.budget.admit(self.channel(), waker)
        } else {
            Admission::Pass
        }
    }

    /// The channel of the current frame, whose prefix must have arrived.
    fn channel(&self) -> u16 {
        u16::from_be_bytes([self.frame[1], self.frame[2]])
    }

    /// The length of the current frame, with its end byte, once its prefix has arrived.
    fn frame_length(&self) -> Option<usize> {
        let payload = self.frame.get(3..FRAME_PREFIX)?.get_u32() as usize;
        Some(payload.saturating_add(FRAME_PREFIX + 1))
    }

    fn finish_frame(&mut self, output: &mut BytesMut) {
        let (kind, channel) = (self.frame[0], self.channel());
        let mut frame = std::mem::take(&mut self.frame);
        let payload = &frame[FRAME_PREFIX..frame.len() - 1];
        let replacement = match kind {
            FRAME_METHOD => self.check_method(channel, payload),
            _ => self.check_content_header(channel, payload),
        };
        match replacement {
            None => output.put_slice(&frame),
            Some(payload) => {
                output.put_u8(kind);
                output.put_u16(channel);
                output.put_u32(payload.len() as u32);
                output.put_slice(&payload);
                output.put_u8(FRAME_END);
            }
        }
        // Keep the allocation for the next frame.
        frame.clear();
        self.frame = frame;
    }

    /// Returns the payload to use instead, if this method is an unreadable `basic.deliver`.
    fn check_method(&mut self, channel: u16, payload: &[u8]) -> Option<Vec<u8>> {
        match parse_class(payload) {
            Ok((_, AMQPClass::Basic(basic::AMQPMethod::Deliver(deliver)))) => {
                let delivery_tag = deliver.delivery_tag;
                self.deliveries.insert(channel, Announced { delivery_tag, flaw: None });
                None
            }
            Ok((_, AMQPClass::Channel(channel::AMQPMethod::OpenOk(_)))) => {
                self.replaced.forget_channel(channel);
                None
            }
            Ok(_) => None,
            Err(_) => {
                let salvage::Deliver { payload, delivery_tag, flaw } = salvage::deliver(payload)?;
                self.deliveries.insert(channel, Announced { delivery_tag, flaw: Some(flaw) });
                Some(payload)
            }
        }
    }

    /// Returns the payload to use instead, if this header has a delivery's unreadable properties.
    fn check_content_header(&mut self, channel: u16, payload: &[u8]) -> Option<Vec<u8>> {
        let Announced { delivery_tag, flaw } = self.deliveries.remove(&channel)?;
        let (start, raw) = payload.split_at_checked(BEFORE_PROPERTIES)?;
        let body_size = (&start[BODY_SIZE_AT..]).get_u64();
        self.budget.charge(channel, body_size.try_into().unwrap_or(usize::MAX));
        let (replacement, detail) = if wire::decode(raw).is_some() {
            (None, flaw?)
        } else {
            let (readable, lost) = salvage::properties(raw);
            let detail = format!("lapin cannot parse its {lost}");
            let also = flaw.map(|flaw| format!(", and {flaw}")).unwrap_or_default();
            (Some([start, &readable].concat()), detail + &also)
        };
        let unreadable = Unreadable { properties: raw.to_vec(), detail };
        self.replaced.insert(channel, delivery_tag, unreadable);
        replacement
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
        let size = (payload.len() as u32).to_be_bytes();
        [&[kind, 0, 1], &size[..], payload, &[FRAME_END]].concat()
    }

    fn delivery(routing_key: &[u8], properties: &[u8]) -> Vec<u8> {
        let start = b"\0\x3c\0\x3c\x01c\0\0\0\0\0\0\0\x07\0\0";
        let deliver = [start, &[routing_key.len() as u8][..], routing_key].concat();
        let header = [b"\0\x3c\0\0\0\0\0\0\0\0\0\x04", properties].concat();
        [frame(FRAME_METHOD, &deliver), frame(FRAME_HEADER, &header), frame(FRAME_BODY, b"body")]
            .concat()
    }

    fn filtered(input: &[u8], chunk: usize) -> (BytesMut, Option<Unreadable>) {
        let (replaced, mut output) = (Replaced::default(), BytesMut::new());
        let mut filter = FrameFilter::new(replaced.clone(), ByteBudget::default());
        for bytes in input.chunks(chunk) {
            assert_eq!(filter.feed(bytes, &mut output, Waker::noop()), None);
        }
        (output, replaced.take(1, 7))
    }

    #[test]
    fn the_readable_headers_survive_beside_an_unreadable_one_and_an_unknown_type() {
        let headers = b"\x20\x80\0\0\0\x09\x01\xffV\x01aV\x01b?\x02id";
        let (output, unreadable) = filtered(&delivery(b"k", headers), 1);
        assert_eq!(output, delivery(b"k", b"\x20\x80\0\0\0\x03\x01aV\x02id"));
        assert_eq!(unreadable.unwrap().properties, headers);
    }

    #[test]
    fn a_stall_falls_between_deliveries_and_a_close_skips_to_the_reply() {
        let (budget, mut output) = (ByteBudget::default(), BytesMut::new());
        budget.limit(1, 3);
        let mut filter = FrameFilter::new(Replaced::default(), budget.clone());
        let (one, reply) = (delivery(b"k", b"\0\0"), frame(FRAME_METHOD, b"\0\x14\0\x29"));
        let input = [&one[..], &reply, &one, &one, &one, &reply].concat();

        let rest = filter.feed(&input, &mut output, Waker::noop()).unwrap();
        assert_eq!(output.split(), [&one[..], &reply].concat());
        drop(budget.hold(4));
        let rest = filter.feed(rest, &mut output, Waker::noop()).unwrap();
        assert_eq!(output.split(), one);
        budget.discard_deliveries();
        for byte in rest.chunks(1) {
            assert_eq!(filter.feed(byte, &mut output, Waker::noop()), None);
        }
        assert_eq!((&output[..], budget.held()), (&reply[..], 4));
    }

    proptest! {
        #[test]
        fn any_delivery_comes_out_readable_and_a_readable_one_unchanged(
            routing_key in prop_oneof![Just(b"k".to_vec()), vec(any::<u8>(), 0..=255)],
            properties in prop_oneof![Just(vec![0, 0]), vec(any::<u8>(), 0..40), vec(0..40_u8, 0..99)],
            chunk in 1..50_usize,
        ) {
            let input = delivery(&routing_key, &properties);
            let (output, unreadable) = filtered(&input, chunk);
            let readable = str::from_utf8(&routing_key).is_ok() && wire::decode(&properties).is_some();
            prop_assert_eq!(output == input, readable);
            prop_assert_eq!(unreadable.map(|one| one.properties), (!readable).then_some(properties));
            prop_assert!(filtered(&output, chunk).1.is_none() && output.ends_with(b"body\xce"));
        }
    }
}
