//! The page that filters and lists dead letters.

use maud::{Markup, html};

use super::layout::{Page, destination, name, table, time, why};
use super::params::{Params, View};
use super::{Problem, action};
use crate::model::failure::Reason;
use crate::outbox::Outbox;
use crate::store::Database;

const PER_PAGE: usize = 50;

pub(super) async fn page<DB: Database>(
    outbox: &Outbox<DB>,
    params: &Params,
) -> Result<Page, Problem> {
    let page = outbox.dead_letters().list(params.filter()?, PER_PAGE).await?;
    let next = page.next.map(|next| {
        let through = Some(next.through).filter(|last| *last < i64::MAX);
        Params { after: Some(next.after), through, ..params.clone() }
    });
    let content = html! {
        (filter_form(params))
        @if page.letters.is_empty() {
            p.notice { "No dead letter matches." }
        } @else {
            (action::form(params, "all that match"))
            (table(&["Id", "Destination", "Why", "Attempts", "Died"], html! {
                @for letter in &page.letters { tr {
                    @let message = &letter.message;
                    td { a href=(Params::letter(View::Letter, letter.sequence).link()) { (name(message.id())) } }
                    td { (destination(message.exchange(), Some(message.routing_key()))) }
                    td { (why(letter.reason, &letter.detail)) }
                    td { (letter.attempts) }
                    td { (time(letter.died_at)) }
                } }
            }))
        }
        nav.row aria-label="Pages" {
            @if params.after.is_some() { a.button href=(params.on(View::Letters).link()) { "First page" } }
            @if let Some(next) = next { a.button rel="next" href=(next.link()) { "Next page" } }
        }
    };
    Ok(Page::new(
        if params.discarded == Some(true) { "Discarded letters" } else { "Dead letters" },
        content,
    ))
}

fn filter_form(params: &Params) -> Markup {
    let texts = [
        ("Exchange", "exchange", &params.exchange, "any; \"\" is the default"),
        ("Routing key", "routing_key", &params.routing_key, "any"),
        ("Id", "id", &params.id, "any"),
    ];
    let times = [("Died since (UTC)", "since", &params.since), ("Until", "until", &params.until)];
    html! {
        form.panel.row role="search" action="?" {
            (Params::of(View::Letters).hidden())
            label { "Reason" select name="reason" {
                option value="" { "any" }
                @for reason in Reason::ALL { option selected[reason.as_str() == params.reason] { (reason) } }
            } }
            @for (label, name, value, hint) in texts {
                label { (label) input name=(name) value=(value) placeholder=(hint); }
            }
            @for (label, name, value) in times {
                label { (label) input type="datetime-local" name=(name) value=(value); }
            }
            label.check {
                input type="checkbox" name="discarded" value="true" checked[params.discarded == Some(true)];
                "Discarded"
            }
            button { "Filter" }
        }
    }
}
