//! What the dashboard shows, and to whom, over plain HTTP.

use axum::response::Redirect;
use lapin_outbox::dashboard::Access;
use lapin_outbox::{Filter, Message};

use crate::finding::one_in_each_state;
use crate::support::*;

on_both!(
    the_first_page_says_what_is_stuck_and_why,
    one_box_finds_a_message_in_any_state_and_each_figure_leads_to_its_list,
    a_large_group_keeps_its_row_among_one_off_keys,
    a_group_has_its_true_first_and_last_failure_and_the_charts_have_periods,
    retrying_messages_are_grouped_by_reason_and_parked_keys_have_a_total,
    that_no_relay_runs_is_the_first_thing_it_says,
    a_long_list_has_a_total_and_pages_both_ways,
    hostile_text_stays_text_and_can_be_acted_on,
    other_sites_and_other_host_names_are_refused,
    beyond_loopback_it_needs_a_password,
    a_request_that_access_refuses_sees_no_body_and_changes_nothing,
);

async fn the_first_page_says_what_is_stuck_and_why<DB: TestDb>(w: &World<DB>) {
    let (_process, url) = w.dashboard("").await;
    let pages = Pages(url);
    pages.until("", "Nothing is stuck").await;
    until("it stops refreshing", async || !pages.get("").await.contains("http-equiv")).await;
    w.kill((0..3).map(|n| w.message("typo", n).with_ordering_key("order-7"))).await;
    w.kill((0..30).map(|n| Message::new("", w.named(&n.to_string()), ""))).await;
    w.short_queue("full", 0).await;
    let _relay = w.start().await;
    w.enqueue(w.messages("full", 10..14)).await;
    until("they are nacked", async || w.stats().await.retrying == 4).await;
    pages.until("", "connected 0 confirmed").await;
    let page = pages.until("", "Retrying 4").await;
    assert_says(
        &page,
        &["Dead 31", "Parked 2", "nacked", "order-7", "NO_ROUTE", "many routing keys", "Relay"],
    );
    assert!(!page.contains("<script") && !page.contains("//"), "it fetches nothing");
    assert!(
        page.contains("http-equiv")
            && !pages.follow(&page, "Stop refreshing").await.contains("http-equiv")
    );
    assert_eq!(listed(&pages.follow(&page, "aria-label=\"30 dead letters\"").await), 30);
    assert_eq!(listed(&pages.follow(&page, "aria-label=\"4 messages\"").await), 4);
    assert!(listed(&pages.follow(&page, " from 2").await) > 0);
    pages.until("", "Backlog at most 6").await;
}

async fn one_box_finds_a_message_in_any_state_and_each_figure_leads_to_its_list<DB: TestDb>(
    w: &World<DB>,
) {
    one_in_each_state(w).await;
    let pages = Pages::open(&w.outbox).await;
    let overview = pages.until("", "Sent 1").await;
    for (state, why, event) in [
        ("Pending", "it waits behind \"retrying\"", "Enqueued"),
        ("Scheduled", "its delay is not over", "It is sent"),
        ("Retrying", "NO_ROUTE", "Attempt 1 failed"),
        ("Parked", "once that letter is replayed", "Enqueued"),
        ("Paused", "its exchange is paused", "Enqueued"),
        ("Sent", "this copy is deleted", "Confirmed by the broker"),
        ("Dead", "until it is replayed or discarded", "Became a dead letter"),
        ("Discarded", "until it is restored", "Discarded"),
    ] {
        let id = state.to_lowercase();
        let list = pages.follow(&overview, &format!("<dt>{state}<")).await;
        let found = pages.get(&format!("?page=messages&q=+{id}+")).await;
        for page in [&list, &found] {
            assert_eq!(listed(page), 1);
            assert_says(page, &[&format!("{id} order {id}"), why]);
        }
        let page = pages.follow(&found, &format!("<code>{id}</code></a>")).await;
        assert_says(&page, &[&format!("State {id}"), why]);
        assert!(words(&page).split_once("Timeline").unwrap().1.contains(event), "{}", words(&page));
    }
    for (name, count) in [("order", 8), ("stuck", 2), ("made-up", 0)] {
        assert_eq!(listed(&pages.get(&format!("?page=messages&q={name}")).await), count);
    }
}

async fn a_large_group_keeps_its_row_among_one_off_keys<DB: TestDb>(w: &World<DB>) {
    let one_offs = (0..190).map(|n| w.message(&format!("one-off.{n}"), n));
    w.kill(one_offs.chain(w.messages("typo", 0..300))).await;
    let page = Pages::open(&w.outbox).await.until("", "Dead 490").await;
    assert_says(
        &page,
        &[&format!("300 {} → typo", w.name), &format!("190 {} → many routing keys", w.name)],
    );
    let groups = w.cli_json("dead summary").await;
    let groups = Vec::from_iter(
        groups.iter().map(|group| (group["count"].as_u64(), group["routing_key"].as_str())),
    );
    assert_eq!(groups, [(Some(300), Some("typo")), (Some(190), None)]);
}

async fn a_group_has_its_true_first_and_last_failure_and_the_charts_have_periods<DB: TestDb>(
    w: &World<DB>,
) {
    w.kill(w.messages("typo", 0..3)).await;
    w.sql("UPDATE outbox_dead_letters SET died_at = died_at - 8 * 86400000").await;
    let summary = async || w.outbox.dead_letters().summary(Filter::all()).await.unwrap().remove(0);
    let before = summary().await;
    w.outbox.dead_letters().replay(Filter::all().id("0")).await.unwrap();
    w.kill([]).await;
    let (after, again) =
        (summary().await, w.outbox.dead_letters().get("0").await.unwrap().unwrap());
    assert_eq!((after.first_failed_at, after.failed_at), (before.first_failed_at, again.died_at));

    let pages = Pages::open(&w.outbox).await;
    let hour = pages.until("", "Dead letters 1, and 2 earlier").await;
    assert_says(&hour, &["A bar for every 60 s"]);
    assert_says(
        &pages.until(&target(&hour, ">Month<"), "Dead letters 3 ").await,
        &["A bar for every 12 h"],
    );
}

async fn retrying_messages_are_grouped_by_reason_and_parked_keys_have_a_total<DB: TestDb>(
    w: &World<DB>,
) {
    w.kill((0..66).map(|n| w.step("typo", n / 2, n))).await;
    w.leave_retrying(w.messages("q", 0..40)).await;
    w.short_queue("q", 0).await;
    w.leave_retrying(w.messages("q", 40..41)).await;
    let page = Pages::open(&w.outbox).await.until("", "Retrying 41").await;
    let rows = [format!("40 {} → q unroutable", w.name), format!("1 {} → q nacked", w.name)];
    assert_says(&page, &[&rows[0], &rows[1], "20 of 33 parked keys"]);
    assert!(w.cli("status").await.ok().contains("20 of 33 parked keys"));
}

async fn that_no_relay_runs_is_the_first_thing_it_says<DB: TestDb>(w: &World<DB>) {
    let pages = Pages::open(&w.outbox).await;
    let begins = async |with: &str| {
        words(&pages.get("").await).replace("Stop refreshing ", "").starts_with(with)
    };
    assert!(!begins("Overview No relay").await, "an outbox with nothing to send needs none");
    w.leave_retrying(vec![w.message("typo", 1)]).await;
    assert!(begins("Overview No relay is running").await);
    let link = w.proxy().await;
    link.set(|faults| faults.down = true);
    let _relay = w.builder_at(&link.url).start().await.unwrap();
    until("it blames the broker", async || {
        begins("Overview No relay can send. The broker is down").await
    })
    .await;
}

async fn a_long_list_has_a_total_and_pages_both_ways<DB: TestDb>(w: &World<DB>) {
    w.kill((0..120).map(|n| w.message("typo", format!("id-{n}")))).await;
    let pages = Pages::open(&w.outbox).await;
    let ids = |page: &str| -> Vec<usize> {
        words(page).split(' ').filter_map(|word| word.strip_prefix("id-")?.parse().ok()).collect()
    };
    for (order, expected) in
        [("", Vec::from_iter((0..120).rev())), ("oldest", Vec::from_iter(0..120))]
    {
        let mut page = pages.get(&format!("?page=letters&order={order}")).await;
        for (index, button) in [
            (0, "Next page"),
            (1, "Next page"),
            (2, "Previous page"),
            (1, "Previous page"),
            (0, "Next page"),
        ] {
            assert_eq!(ids(&page), expected.chunks(50).nth(index).unwrap());
            assert_eq!(
                ["Previous page", "Next page"].map(|name| page.contains(name)),
                [index > 0, index < 2]
            );
            assert_says(&page, &["120 dead letters"]);
            page = pages.follow(&page, button).await;
        }
    }

    w.sql("UPDATE outbox_dead_letters SET died_at = 86400000 WHERE id = 'id-7'").await;
    for (offset, count) in [("%2B09:00", 0), ("+09:00", 0), ("Z", 1), ("", 1)] {
        let page = pages.get(&format!("?page=letters&until=1970-01-02T08:00{offset}")).await;
        assert_eq!(listed(&page), count, "{offset}");
    }
    for (query, status, why) in [
        ("page=letters&since=noon", 400, "Write a time like"),
        ("page=letters&reason=x", 400, "not the name of a reason"),
        ("page=letter&letter=abc", 400, "use the search box"),
        ("page=x", 400, "not one of the dashboard's"),
        ("page=message&sequence=999", 404, "no such message"),
    ] {
        let (given, page) = pages.request(&format!("?{query}"), &[]).await;
        assert_eq!(given, status, "{query}");
        assert_says(&page, &[why]);
    }
}

async fn hostile_text_stays_text_and_can_be_acted_on<DB: TestDb>(w: &World<DB>) {
    let evil = "\"'></textarea><script>alert(1)</script>&\n";
    let message =
        Message::new("", evil, evil).with_id(evil).with_header(evil, evil).with_reference(evil);
    w.kill([message.with_ordering_key(evil), Message::new(&w.name, "", vec![0xff, 0])]).await;
    w.outbox.pause(lapin_outbox::Pause::Queue(evil.into())).await.unwrap();
    let (_process, url) = w.dashboard("").await;
    let pages = Pages(url);
    let first = pages.until("", "Parked keys").await;
    let letters = pages.follow(&first, "aria-label=\"1 dead letter\"").await;
    assert_eq!(listed(&letters), 1);
    let letter = pages.get("?page=message&sequence=1").await;
    let correction = pages.follow(&letter, "Correct the body").await;
    let resume = pages.follow(&first, "Resume…").await;
    let confirmation = pages.get("?action=discard&sequence=1&to_exchange=%3Cscript%3E").await;
    for page in [
        &first,
        &letters,
        &letter,
        &correction,
        &resume,
        &confirmation,
        &pages.get("?page=controls").await,
    ] {
        assert!(
            !page.contains("<script")
                && page.contains("content-security-policy: default-src 'none'")
        );
    }
    assert!(pages.get("?page=message&sequence=2").await.contains("000000  ff 00 "));
    let download = pages.follow(&letter, "Download").await;
    assert!(
        download.contains("attachment")
            && download.contains("octet-stream")
            && download.ends_with(evil)
    );
    pages.confirm(&confirmation, &[]).await;
    pages.confirm(&resume, &[]).await;
    assert_eq!((w.stats().await.dead, w.stats().await.parked_keys), (1, 0));
    assert_eq!(w.outbox.settings().await.unwrap().paused, []);
}

async fn other_sites_and_other_host_names_are_refused<DB: TestDb>(w: &World<DB>) {
    w.kill([w.message("typo", 1)]).await;
    let (_process, url) = w.dashboard("").await;
    let discard = format!("{url}?action=discard&count=1");
    for header in [
        "Sec-Fetch-Site: cross-site",
        "Sec-Fetch-Site: same-site",
        "Origin: http://elsewhere.example",
        "Origin: http://127.0.0.1:1",
        "Origin: null",
        "Referer: http://elsewhere.example/",
        "Host: elsewhere.example",
    ] {
        assert_eq!(http(&discard, &["-XPOST", "-H", header]).await.0, 403, "{header}");
    }
    assert_eq!(http(&url, &["-H", "Host: 127.0.0.1.elsewhere.example"]).await.0, 403);
    assert_eq!(http(&discard, &["-H", "Host: localhost:9"]).await.0, 200);
    assert_eq!(w.stats().await.dead, 1, "a GET changes nothing");
    let own = format!("Origin: {}", url.trim_end_matches('/'));
    assert_eq!(http(&discard, &["-XPOST", "-H", &own]).await.0, 303);
    w.until_dead(0).await;
}

async fn beyond_loopback_it_needs_a_password<DB: TestDb>(w: &World<DB>) {
    w.cli("dashboard --listen 0.0.0.0:0").await.fails(2, "needs a password");
    let (_process, url) = w.dashboard("op:en").await;
    for (login, status) in [(&[][..], 401), (&["-u", "me:op"], 401), (&["-u", "me:op:en"], 200)] {
        assert_eq!(http(&url, login).await.0, status);
    }
}

async fn a_request_that_access_refuses_sees_no_body_and_changes_nothing<DB: TestDb>(w: &World<DB>) {
    assert!(Access::password("").is_err());
    w.kill([w.message("typo", "private")]).await;
    let by_cookie = Access::check(|request| async move {
        match request.headers.get("cookie") {
            Some(cookie) if cookie == "role=admin" => Ok(()),
            _ => Err(Redirect::to("/login")),
        }
    });
    for (access, refusal, login) in [
        (Access::password("open").unwrap(), 401, ["-u", "me:open"]),
        (by_cookie, 303, ["-b", "role=admin"]),
    ] {
        let Pages(url) = Pages::nested(w.outbox.clone(), access).await;
        let body = format!("{url}?page=body&sequence=1");
        let (status, response) = http(&body, &["-u", "me:wrong"]).await;
        assert!(status == refusal && !response.contains("private"), "{response}");
        assert_eq!(http(&format!("{url}?action=discard&count=1"), &["-XPOST"]).await.0, refusal);
        assert_eq!(w.stats().await.dead, 1);
        assert!(http(&body, &login).await.1.ends_with("private"));
    }
}
