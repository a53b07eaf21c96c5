//! The values of headers, and how they convert.

use lapin::types::{AMQPValue, FieldArray, FieldTable};
use serde_json::{Value, json};

use crate::error::InvalidMessage;

/// The value of a header: text, a number, a `bool`, any of lapin's [`AMQPValue`]s, or JSON
/// through `try_from`.
#[derive(Clone, Debug, PartialEq)]
pub struct HeaderValue(pub(crate) AMQPValue);

macro_rules! convert {
    ($($source:ty => $make:expr),* $(,)?) => {$(
        impl From<$source> for HeaderValue {
            fn from(value: $source) -> Self {
                Self($make(value))
            }
        }
    )*};
}

fn text(value: impl Into<String>) -> AMQPValue {
    AMQPValue::LongString(value.into().into())
}

convert! {
    AMQPValue => std::convert::identity,
    &str => text,
    &String => text,
    String => text,
    bool => AMQPValue::Boolean,
    i8 => AMQPValue::ShortShortInt,
    u8 => AMQPValue::ShortShortUInt,
    i16 => AMQPValue::ShortInt,
    u16 => AMQPValue::ShortUInt,
    i32 => AMQPValue::LongInt,
    u32 => AMQPValue::LongUInt,
    i64 => AMQPValue::LongLongInt,
    f32 => AMQPValue::Float,
    f64 => AMQPValue::Double,
    FieldArray => AMQPValue::FieldArray,
    FieldTable => AMQPValue::FieldTable,
}

impl From<HeaderValue> for AMQPValue {
    fn from(value: HeaderValue) -> Self {
        value.0
    }
}

impl TryFrom<Value> for HeaderValue {
    type Error = InvalidMessage;

    fn try_from(value: Value) -> Result<Self, InvalidMessage> {
        let field = |value: Value| Self::try_from(value).map(|value| value.0);
        Ok(match value {
            Value::Null => Self(AMQPValue::Void),
            Value::Bool(flag) => flag.into(),
            Value::String(text) => text.into(),
            Value::Number(number) => match (number.as_i64(), number.as_f64()) {
                (Some(whole), _) => whole.into(),
                // A whole number beyond 64 bits arrives here already rounded.
                (None, Some(real)) if real.abs() < i64::MAX as f64 => real.into(),
                _ => return Err(InvalidMessage::NumberTooLarge(number.to_string())),
            },
            Value::Array(items) => {
                let items: Result<Vec<_>, _> = items.into_iter().map(field).collect();
                FieldArray::from(items?).into()
            }
            Value::Object(object) => {
                let mut table = FieldTable::default();
                for (name, value) in object {
                    super::short_string("header name", &name)?;
                    table.insert(name.into(), field(value)?);
                }
                table.into()
            }
        })
    }
}

/// A header without its AMQP type.
pub(super) fn plain(value: &AMQPValue) -> Value {
    match value {
        AMQPValue::LongString(text) => text.to_string().into(),
        AMQPValue::FieldArray(items) => items.into_iter().map(plain).collect(),
        AMQPValue::FieldTable(table) => {
            table.into_iter().map(|(name, value)| (name.to_string(), plain(value))).collect()
        }
        tagged => json!(tagged).as_object().and_then(|tag| tag.values().next().cloned()).into(),
    }
}

/// The text in a string of either AMQP type, if that is UTF-8.
pub(crate) fn text_of(value: &AMQPValue) -> Option<&str> {
    match value {
        AMQPValue::LongString(text) => str::from_utf8(text.as_bytes()).ok(),
        AMQPValue::ShortString(text) => Some(text.as_str()),
        _ => None,
    }
}

/// The number in any of AMQP's integer types. Each client library picks its own width.
pub(crate) fn integer_of(value: &AMQPValue) -> Option<i64> {
    match *value {
        AMQPValue::ShortShortInt(number) => Some(number.into()),
        AMQPValue::ShortShortUInt(number) => Some(number.into()),
        AMQPValue::ShortInt(number) => Some(number.into()),
        AMQPValue::ShortUInt(number) => Some(number.into()),
        AMQPValue::LongInt(number) => Some(number.into()),
        AMQPValue::LongUInt(number) => Some(number.into()),
        AMQPValue::LongLongInt(number) => Some(number),
        _ => None,
    }
}

/// An integer of any AMQP type that is in the range of a `u32`.
pub(crate) fn count_of(value: &AMQPValue) -> Option<u32> {
    integer_of(value)?.try_into().ok()
}
