//! Dead letters over time, as bars that each lead to their letters.

use maud::{Markup, Render, html};

use super::layout::{age, clock, letters, number};
use super::params::{Params, View};
use crate::error::Error;
use crate::store::{Database, Store};
use crate::util::millis;

const BARS: i64 = 48;
/// The minutes that a bar may stand for.
const STEPS: [i64; 6] = [1, 5, 30, 180, 1440, 10_080];

pub(super) struct Chart {
    start: i64,
    step: i64,
    counts: Vec<u64>,
}

impl Chart {
    /// Up to now, in the finest steps that reach back to the first letter.
    pub(super) async fn count<DB: Database>(store: &Store<DB>) -> Result<Self, Error> {
        let [first, now] = store.first_death().await?;
        let minutes = STEPS.into_iter().find(|minutes| now - first < minutes * 60_000 * (BARS - 1));
        let step = minutes.unwrap_or(STEPS[STEPS.len() - 1]) * 60_000;
        let start = (now / step + 1 - BARS) * step;
        Ok(Self { start, step, counts: store.deaths_by_time(start, step, BARS).await? })
    }
}

impl Render for Chart {
    fn render(&self) -> Markup {
        let most = self.counts.iter().copied().max().unwrap_or(0).max(1);
        let start_of = |bar: i64| self.start + bar * self.step;
        html! {
            figure {
                figcaption.quiet {
                    "A bar for every " (age(millis::to_duration(self.step))) "; the tallest is "
                    (number(most)) ". Times are in UTC."
                }
                div.bars {
                    @for (bar, count) in (0..).zip(&self.counts) {
                        @if *count == 0 { span {} } @else {
                            @let [since, until] = [bar, bar + 1].map(|bar| clock(start_of(bar), "%FT%R"));
                            @let label = format!("{} from {}", letters(*count), since.replace('T', " "));
                            a href=(Params { since, until, ..Params::of(View::Letters) }.link())
                                title=(label) aria-label=(label) {
                                span style={ "height:" (count * 100 / most) "%" } {}
                            }
                        }
                    }
                }
                div.axis.quiet {
                    @for bar in [0, BARS / 2, BARS] { span { (clock(start_of(bar), "%b %-d, %R")) } }
                }
            }
        }
    }
}
