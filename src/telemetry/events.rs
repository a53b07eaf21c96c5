//! Sends events to those who listen.

use tokio::sync::broadcast;

use crate::model::event::{Event, Events};

/// How far a listener may fall behind: a few windows.
const BACKLOG: usize = 16_384;

/// Holds the channel weakly, so that listeners learn when the relay has ended.
#[derive(Clone)]
pub(crate) struct Emitter(broadcast::WeakSender<Event>);

impl Emitter {
    /// Also returns what keeps the channel open.
    pub(crate) fn new() -> (Self, broadcast::Sender<Event>) {
        let sender = broadcast::Sender::new(BACKLOG);
        (Self(sender.downgrade()), sender)
    }

    /// `events` is not even iterated while nobody listens.
    pub(crate) fn emit(&self, events: impl IntoIterator<Item = Event>) {
        if let Some(sender) = self.0.upgrade().filter(|sender| sender.receiver_count() > 0) {
            events.into_iter().for_each(|event| drop(sender.send(event)));
        }
    }

    pub(crate) fn listen(&self) -> Events {
        Events::new(
            self.0.upgrade().map_or_else(|| broadcast::channel(1).1, |sender| sender.subscribe()),
        )
    }
}
