//! The dashboard, over plain HTTP.

use axum::response::Redirect;
use lapin_outbox::Message;
use lapin_outbox::dashboard::{self, Access};

use crate::support::*;

on_both!(
    the_first_page_says_what_is_stuck_and_why,
    nested_under_a_path_it_pages_filters_and_replays_what_was_confirmed,
    hostile_text_stays_text_and_can_be_acted_on,
    other_sites_and_other_host_names_are_refused,
    beyond_loopback_it_needs_a_password,
    a_request_that_access_refuses_sees_no_body_and_changes_nothing,
);

/// The target of the link or form whose tag has `marker`, or whose text begins so.
fn target(page: &str, marker: &str) -> String {
    let at = page.find(marker).unwrap_or_else(|| panic!("no {marker} in {page}"));
    let tag = &page[page[..at].rfind("<a ").max(page[..at].rfind("<form ")).unwrap()..];
    let query = tag.split_once("=\"?").unwrap().1.split('"').next().unwrap();
    format!("?{}", query.replace("&amp;", "&"))
}

async fn get(url: impl AsRef<str>) -> String {
    let (status, page) = http(url.as_ref(), &[]).await;
    assert_eq!(status, 200, "{page}");
    page
}

async fn overview(url: &str, with: &str) -> String {
    until(&format!("it shows {with}"), async || get(url).await.contains(with)).await;
    get(url).await
}

/// Serves the dashboard as part of an application, and returns its URL.
async fn serve_nested<DB: TestDb>(w: &World<DB>, access: Access) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/admin/outbox", listener.local_addr().unwrap());
    let app =
        axum::Router::new().nest("/admin/outbox", dashboard::router(w.outbox.clone(), access));
    tokio::spawn(axum::serve(listener, app).into_future());
    url
}

async fn the_first_page_says_what_is_stuck_and_why<DB: TestDb>(w: &World<DB>) {
    let (_process, url) = w.dashboard("").await;
    overview(&url, "Nothing is stuck").await;
    w.kill((0..3).map(|n| w.message("typo", n).with_ordering_key("order-7"))).await;
    w.kill((0..30).map(|n| Message::new("", w.named(&n.to_string()), ""))).await;
    w.short_queue("full", 0).await;
    let _relay = w.start().await;
    w.enqueue(w.messages("full", 10..14)).await;
    until("they are nacked", async || w.stats().await.retrying == 4).await;
    let page = overview(&url, "<dt>Retrying</dt><dd>4<").await;
    for part in ["<dt>Dead</dt><dd>31<", "nacked", "order-7", "NO_ROUTE", "many routing keys", "31"]
    {
        assert!(page.contains(part), "no {part} in {page}");
    }
    assert!(!page.contains("<script") && !page.contains("//"), "it fetches nothing");
    let letters = get(format!("{url}{}", target(&page, "aria-label=\"30 dead letters\""))).await;
    assert_eq!(letters.matches("page=letter&").count(), 30);
    let bar = get(format!("{url}{}", target(&page, " from 2"))).await;
    assert!(bar.contains("page=letter&"));
}

async fn nested_under_a_path_it_pages_filters_and_replays_what_was_confirmed<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    w.kill([w.messages("typo", 0..70), w.messages("other", 70..75)].concat()).await;
    let url = serve_nested(w, Access::already_behind_my_own_login()).await;

    let first =
        get(format!("{url}?page=letters&routing_key=typo&since=2020-01-01T00:00&id=")).await;
    let second = get(format!("{url}{}", target(&first, "Next page"))).await;
    assert_eq!([&first, &second].map(|page| page.matches("page=letter&").count()), [50, 20]);
    for bad in ["page=letters&since=noon", "page=letters&reason=x", "page=confirm", "page=x"] {
        assert_eq!(http(&format!("{url}?{bad}"), &[]).await.0, 400, "{bad}");
    }
    assert_eq!(http(&format!("{url}?page=letter&letter=999"), &[]).await.0, 404);

    let confirm =
        get(format!("{url}?page=confirm&action=replay&routing_key=typo&to_routing_key=q")).await;
    assert!(confirm.contains("Replay 70 dead letters?") && w.stats().await.dead == 75);
    w.kill([w.message("typo", "too late")]).await;
    let replay = format!("{url}{}", target(&confirm, "method=\"post\""));
    assert_eq!(http(&replay.replace("count=70", "count=69"), &["-XPOST"]).await.0, 409);
    assert!(http(&replay, &["-XPOST"]).await.1.contains("Replayed 70 dead letters"));
    w.cli("relay --until-empty").await.ok();
    assert_each_once(&w.take_ids("q").await, &numbered(0..70));
    overview(&url, "<dt>Dead</dt><dd>6<").await;
}

async fn hostile_text_stays_text_and_can_be_acted_on<DB: TestDb>(w: &World<DB>) {
    let evil = "\"'><script>alert(1)</script>&\n";
    let message = Message::new("", evil, evil).with_id(evil).with_header(evil, evil);
    w.kill([message.with_ordering_key(evil), Message::new(&w.name, "", vec![0xff, 0])]).await;
    let (_process, url) = w.dashboard("").await;
    let first = overview(&url, "alert(1)").await;
    let letters = get(format!("{url}{}", target(&first, "aria-label=\"1 dead letter\""))).await;
    assert_eq!(letters.matches("page=letter&").count(), 1);
    let letter = get(format!("{url}?page=letter&letter=1")).await;
    let confirm =
        get(format!("{url}?page=confirm&action=discard&letter=1&to_exchange=%3Cscript%3E")).await;
    for page in [&first, &letters, &letter, &confirm] {
        assert!(
            !page.contains("<script")
                && page.contains("content-security-policy: default-src 'none'")
        );
    }
    assert!(get(format!("{url}?page=letter&letter=2")).await.contains("000000  ff 00 "));
    let download = get(format!("{url}{}", target(&letter, "Download"))).await;
    assert!(
        download.contains("attachment")
            && download.contains("octet-stream")
            && download.ends_with(evil)
    );
    http(&format!("{url}{}", target(&confirm, "method=\"post\"")), &["-XPOST"]).await;
    assert_eq!((w.stats().await.dead, w.stats().await.parked_keys), (1, 0));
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
    assert_eq!((http(&discard, &["-XPOST", "-H", &own]).await.0, w.stats().await.dead), (200, 0));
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
        let url = serve_nested(w, access).await;
        let body = format!("{url}?page=body&letter=1");
        let (status, response) = http(&body, &["-u", "me:wrong"]).await;
        assert!(status == refusal && !response.contains("private"), "{response}");
        assert_eq!(http(&format!("{url}?action=discard&count=1"), &["-XPOST"]).await.0, refusal);
        assert_eq!(w.stats().await.dead, 1);
        assert!(http(&body, &login).await.1.ends_with("private"));
    }
}
