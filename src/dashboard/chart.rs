//! The backlog, the rates and the dead letters over time, as bars.

use maud::{Html, html};
use serde::{Deserialize, Serialize};

use super::layout::{age, clock, counted, number};
use super::params::{Params, View};
use crate::error::Error;
use crate::store::activity::Activity;
use crate::store::{Database, Store};
use crate::util::millis;

const MINUTE: i64 = 60_000;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Period {
    #[default]
    Hour,
    Day,
    Week,
    Month,
}

impl Period {
    const ALL: [(Self, &str); 4] =
        [(Self::Hour, "Hour"), (Self::Day, "Day"), (Self::Week, "Week"), (Self::Month, "Month")];

    /// How many bars it has, and the minutes that each stands for.
    fn bars(self) -> (i64, i64) {
        match self {
            Self::Hour => (60, 1),
            Self::Day => (48, 30),
            Self::Week => (56, 180),
            Self::Month => (60, 720),
        }
    }
}

/// One period, up to now.
pub(super) struct Charts {
    period: Period,
    first_minute: i64,
    activity: Vec<Activity>,
}

impl Charts {
    pub(super) async fn read<DB: Database>(
        store: &Store<DB>,
        period: Period,
    ) -> Result<Self, Error> {
        let (bars, step) = period.bars();
        let first_minute = (store.now().await? / MINUTE / step + 1 - bars) * step;
        Ok(Self { period, first_minute, activity: store.activity(first_minute, step).await? })
    }

    /// Adds up values that are given by their minutes.
    fn heights(&self, values: impl Iterator<Item = (i64, u64)>) -> Vec<u64> {
        let (bars, step) = self.period.bars();
        let mut heights = vec![0; bars as usize];
        for (minute, value) in values.filter(|(minute, _)| *minute >= self.first_minute) {
            heights
                .get_mut(((minute - self.first_minute) / step) as usize)
                .into_iter()
                .for_each(|sum| *sum += value);
        }
        heights
    }

    fn time_of(&self, bar: i64, pattern: &str) -> String {
        clock((self.first_minute + bar * self.period.bars().1) * MINUTE, pattern)
    }

    /// `deaths` are by the minute.
    pub(super) fn render(&self, deaths: &[(i64, u64)], params: &Params) -> Html {
        let series = |value: fn(&Activity) -> u64| {
            self.heights(self.activity.iter().map(|step| (step.minute, value(step))))
        };
        let step = millis::to_duration(self.period.bars().1 * MINUTE);
        let backlog = series(|step| step.backlog.unwrap_or(0));
        let rates = [
            ("Confirmed", "good", series(|step| step.totals.confirmed)),
            ("Handled", "good", series(|step| step.totals.handled)),
            ("Retried", "warn", series(|step| step.totals.retried)),
        ];
        let dead = self.heights(deaths.iter().copied());
        let earlier = deaths.iter().map(|(_, count)| count).sum::<u64>() - dead.iter().sum::<u64>();
        let most = |heights: &[u64]| heights.iter().copied().max().unwrap_or(0);
        html! {
            div.title {
                h2 { "Over time" }
                nav.periods aria-label="Period" { @for (period, label) in Period::ALL {
                    a href=(Params { period: Some(period), ..params.clone() }.link())
                        aria-current=[(period == self.period).then_some("true")] { (label) }
                } }
            }
            p.quiet { "A bar for every " (age(step)) ", in UTC. The backlog is counted only while a relay or a consumer runs." }
            div.charts {
                @let highest = self.activity.iter().filter_map(|step| step.backlog).max();
                @let summary = highest.map_or("not counted".to_owned(), |highest| format!("at most {}", number(highest)));
                (self.chart("Backlog", &summary, "", &backlog))
                @for (title, tone, heights) in &rates {
                    @if most(heights) > 0 || *title == "Confirmed" {
                        @let rate = most(heights) as f64 / step.as_secs_f64();
                        @let total = number(heights.iter().sum());
                        (self.chart(title, &format!("{total}, at most {rate:.2} a second"), tone, heights))
                    }
                }
                @if !deaths.is_empty() {
                    @let rest = if earlier > 0 { format!(", and {} earlier", number(earlier)) } else { String::new() };
                    (self.chart("Dead letters", &format!("{}{rest}", number(dead.iter().sum())), "bad", &dead))
                }
            }
        }
    }

    /// The bars of dead letters lead to their lists.
    fn chart(&self, title: &str, summary: &str, tone: &str, heights: &[u64]) -> Html {
        let (most, bars) =
            (heights.iter().copied().max().unwrap_or(0).max(1), heights.len() as i64);
        html! {
            figure class=(tone) {
                figcaption { strong { (title) } " " span.quiet { (summary) } }
                div.bars {
                    @for (bar, &height) in (0..).zip(heights) {
                        @let fill = html! { span style={ "height:" (height * 100 / most) "%" } {} };
                        @let from = self.time_of(bar, "%F %R");
                        @if height == 0 { span {} } @else if tone == "bad" {
                            @let [since, until] = [bar, bar + 1].map(|bar| self.time_of(bar, "%FT%R"));
                            @let label = format!("{} from {from}", counted(height, "dead letter"));
                            a href=(Params { since, until, ..Params::of(View::Letters) }.link())
                                title=(label) aria-label=(label) { (fill) }
                        } @else { span title={ (number(height)) " at " (from) } { (fill) } }
                    }
                }
                div.axis.quiet { @for bar in [0, bars / 2, bars] { span { (self.time_of(bar, "%b %-d, %R")) } } }
            }
        }
    }
}
