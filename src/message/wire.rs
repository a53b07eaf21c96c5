//! Properties as AMQP wire bytes: how they are stored, because it is lossless and gives their size.

use lapin::BasicProperties;
use lapin::protocol::basic::{gen_properties, parse_properties};
use lapin::types::AMQPValue;

use super::Message;
use crate::error::InvalidMessage;

/// The header that tells consumers a message's ordering key. It is added on sending.
pub(crate) const ORDERING_KEY_HEADER: &str = "x-outbox-ordering-key";
/// RabbitMQ's default `frame_max`.
pub(crate) const DEFAULT_FRAME_MAX: usize = 131_072;
/// What a content header frame holds besides the properties.
const FRAME_OVERHEAD: usize = 20;
/// Besides its name and text, a string header has its name's length (1 byte), its type (1) and its
/// text's length (4).
const STRING_HEADER_OVERHEAD: usize = 6;
/// A table of headers starts with its length.
const TABLE_OVERHEAD: usize = 4;

impl Message {
    /// The properties as they are published: with the id, and with the ordering key if there is one.
    pub(crate) fn wire_properties(&self) -> BasicProperties {
        let properties = self.properties.clone().with_message_id(self.id().into());
        let Some(key) = self.ordering_key() else { return properties };
        let mut headers = properties.headers().clone().unwrap_or_default();
        headers.insert(ORDERING_KEY_HEADER.into(), AMQPValue::LongString(key.into()));
        properties.with_headers(headers)
    }

    /// How many bytes the ordering key's header adds to the encoded properties. Too high, and so
    /// still safe, if that header replaces one of the same name.
    pub(crate) fn ordering_key_header_size(&self) -> usize {
        let Some(key) = self.ordering_key() else { return 0 };
        let table = if self.properties.headers().is_some() { 0 } else { TABLE_OVERHEAD };
        table + STRING_HEADER_OVERHEAD + ORDERING_KEY_HEADER.len() + key.len()
    }
}

pub(crate) fn encode(properties: &BasicProperties) -> Result<Vec<u8>, InvalidMessage> {
    let written = gen_properties(properties)(Vec::new().into());
    Ok(written.map_err(|_| InvalidMessage::Unencodable)?.write)
}

pub(crate) fn decode(bytes: &[u8]) -> Option<BasicProperties> {
    let (rest, properties) = parse_properties(bytes).ok()?;
    rest.is_empty().then_some(properties)
}

/// Checks that `encoded` bytes of properties, and the id added on sending, fit one frame.
pub(crate) fn fit(encoded: usize, id: &str, frame_max: usize) -> Result<(), InvalidMessage> {
    let size = encoded + 1 + id.len();
    let limit = frame_max.saturating_sub(FRAME_OVERHEAD);
    if size > limit {
        return Err(InvalidMessage::PropertiesTooLarge { size, limit });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_message_with_an_ordering_key_gains_the_header_and_its_size_is_exact() {
        let plain = Message::new("", "", "");
        assert_eq!(plain.wire_properties().headers(), &None);
        let keyed = plain.clone().with_ordering_key("é");
        for message in [plain, keyed.clone(), keyed.with_header("h", 1)] {
            let stored = encode(&message.properties).unwrap().len();
            let added = 1 + message.id().len() + message.ordering_key_header_size();
            assert_eq!(encode(&message.wire_properties()).unwrap().len(), stored + added);
        }
    }
}
