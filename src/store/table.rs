//! The three tables that hold messages, and the SQL that says which state a waiting row is in.

use crate::model::state::State;

/// The tables that share one sequence of row numbers, in the order in which a message passes them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Table {
    Messages,
    Dead,
    Sent,
}

impl Table {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Messages => "outbox_messages",
            Self::Dead => "outbox_dead_letters",
            Self::Sent => "outbox_sent",
        }
    }

    pub(super) fn states(self) -> &'static [State] {
        match self {
            Self::Messages => State::WAITING,
            Self::Dead => &[State::Dead, State::Discarded],
            Self::Sent => &[State::Sent],
        }
    }

    /// The column that `since` and `until` are about.
    pub(super) fn time(self) -> &'static str {
        match self {
            Self::Messages => "enqueued_at",
            Self::Dead => "died_at",
            Self::Sent => "sent_at",
        }
    }

    /// The conditions of the indexes that together list its ordering keys.
    pub(super) fn key_indexes(self) -> &'static [&'static str] {
        match self {
            Self::Messages => &[
                "lane = {lane} AND ordering_key IS NOT NULL AND place = {in_line}",
                "lane = {lane} AND ordering_key IS NOT NULL AND place > 0",
            ],
            Self::Dead => &[
                "lane = {lane} AND {parks}",
                "ordering_key IS NOT NULL AND (discarded_at IS NOT NULL OR reason = 'expired')",
            ],
            Self::Sent => &["ordering_key IS NOT NULL"],
        }
    }
}

/// The dead letter that parks the ordering key of the waiting row `t`.
pub(super) const PARKING_LETTER: &str = "
    (SELECT seq FROM outbox_dead_letters
     WHERE lane = t.lane AND {parks} AND ordering_key BETWEEN t.ordering_key AND t.ordering_key
     ORDER BY ordering_key, seq LIMIT 1)";

/// The name of the [`State`] of the waiting row `t`.
pub(super) fn waiting_state() -> String {
    format!(
        "(CASE WHEN ordering_key IS NOT NULL AND {PARKING_LETTER} IS NOT NULL THEN 'parked'
               WHEN lane >= 0 AND EXISTS (SELECT 1 FROM outbox_settings WHERE name = 'pause all')
                 OR lane = 0 AND exchange IN (SELECT value FROM outbox_settings WHERE name LIKE 'pause exchange %')
                 OR lane > 0 AND lane IN (SELECT id FROM outbox_consumers WHERE queue IN (
                     SELECT value FROM outbox_settings WHERE name LIKE 'pause queue %')) THEN 'paused'
               WHEN first_due_at IS NOT NULL THEN 'retrying'
               WHEN lane > 0 THEN 'received'
               WHEN lane = 0 AND {{range}} = 1 AND due_at > (SELECT {{now}}) THEN 'scheduled'
               ELSE 'pending' END)"
    )
}

/// Conditions that indexes serve, and that together cover every waiting row in `state`.
pub(super) fn superset_of(state: State) -> &'static [&'static str] {
    match state {
        State::Pending => &[
            "place <= 1 AND lane = 0 AND {range} IN (0, 2)",
            "place <= 1 AND lane = 0 AND {range} = 1 AND due_at <= {now}",
            "place <= 1 AND lane = -1",
            "place = {held} AND exchange >= ''",
            "ordering_key IS NOT NULL AND place > 0 AND lane = 0",
        ],
        State::Scheduled => &["place <= 1 AND lane = 0 AND {range} = 1 AND due_at > {now}"],
        State::Retrying => &["first_due_at IS NOT NULL AND lane >= -1"],
        State::Parked => &[
            "ordering_key IS NOT NULL AND place > 0 AND lane >= 0",
            // The rows that no worker has set aside yet.
            "seq = ANY(ARRAY(
                 SELECT m.seq FROM (SELECT DISTINCT lane, ordering_key FROM outbox_dead_letters WHERE {parks} AND lane >= 0) AS letter
                 CROSS JOIN outbox_messages AS m WHERE m.seq = ANY(ARRAY(
                     SELECT seq FROM outbox_messages
                     WHERE lane = letter.lane AND ordering_key IS NOT NULL AND place = {in_line}
                       AND ordering_key BETWEEN letter.ordering_key AND letter.ordering_key
                     ORDER BY ordering_key, seq))))",
        ],
        State::Paused => &["EXISTS (SELECT 1 FROM outbox_settings WHERE name LIKE 'pause %')"],
        State::Received => {
            &["place <= 1 AND lane > 0", "ordering_key IS NOT NULL AND place > 0 AND lane > 0"]
        }
        State::Sent | State::Dead | State::Discarded => &[],
    }
}
