//! The dashboard while Postgres is slow, cut off or restarted.

use sqlx::Postgres;

use crate::support::*;

/// Curl gives up on a page that takes longer than an operator should have to wait.
const PROMPTLY: &[&str] = &["--max-time", "3"];

async fn assert_unreachable(pages: &Pages, cause: &str) {
    for query in ["", "?page=messages&q=1", ""] {
        let (status, page) = pages.request(query, PROMPTLY).await;
        assert!(status == 503 && page.contains("http-equiv=\"refresh\""), "{}", words(&page));
        assert_says(&page, &["Cannot reach the database", cause]);
    }
}

async fn assert_recovered(pages: &Pages) {
    for _ in 0..6 {
        assert_eq!(listed(&pages.get("?page=letters").await), 3);
        assert!(!words(&pages.get("").await).contains("failed:"));
    }
    pages.until("", "Dead 3").await;
}

/// The command's dashboard on `database_url`, with every connection of its pool open.
async fn warmed_up(database_url: &str) -> (tokio::process::Child, Pages) {
    let mut child =
        command(database_url, "").args(["dashboard", "--listen", "127.0.0.1:0"]).spawn().unwrap();
    let pages = Pages(announced(child.stdout.take().unwrap(), "is at ").await);
    futures_util::future::join_all([(); 8].map(|()| pages.until("", "Dead 3"))).await;
    (child, pages)
}

#[test]
fn a_cut_connection_is_named_at_once_and_costs_no_error_once_it_is_back() {
    run::<Postgres>(async |w| {
        w.kill(w.messages("typo", 0..3)).await;
        let link = Proxy::tcp(&w.database_url).await;
        let (_process, pages) = warmed_up(&link.url).await;
        link.cut();
        assert_recovered(&pages).await;
        link.set(|faults| faults.down = true);
        assert_unreachable(&pages, "error communicating").await;
        link.heal();
        assert_recovered(&pages).await;
        link.set(|faults| faults.silent = true);
        assert_unreachable(&pages, "did not answer").await;
        link.heal();
        link.cut();
        assert_recovered(&pages).await;
    });
}

#[test]
fn it_outlasts_a_restart_of_postgres() {
    run::<Postgres>(async |w| {
        let server = Server::new("postgres");
        let w = &w.elsewhere(&server.start().await, &w.url).await;
        w.kill(w.messages("typo", 0..3)).await;
        let (_process, pages) = warmed_up(&w.database_url).await;
        server.stop().await;
        assert_unreachable(&pages, "refused").await;
        server.start().await;
        assert_recovered(&pages).await;
        // With no request in between, the pool still has its old connections.
        server.kill().await;
        server.start().await;
        assert_recovered(&pages).await;
    });
}

#[test]
fn a_browser_gets_an_interim_page_until_a_slow_one_is_ready() {
    run::<Postgres>(async |w| {
        w.kill(w.messages("typo", 0..3)).await;
        let pages = Pages::open(&w.outbox).await;
        let as_browser =
            async || pages.request("?page=letters", &["-H", "Accept: text/html"]).await;
        let mut lock = Postgres::open(&w.database_url).await.begin().await.unwrap();
        Postgres::run(&mut lock, "LOCK outbox_dead_letters".into()).await.unwrap();
        for _ in 0..5 {
            let (status, page) = as_browser().await;
            assert!(status == 202 && page.contains("http-equiv=\"refresh\" content=\"0\""));
        }
        let waiting =
            "pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE '%AS matches%'";
        let ours = format!("{waiting} AND application_name = '{}'", w.name);
        until("one query serves them all", async || w.count(&ours).await == 1).await;
        lock.rollback().await.unwrap();
        until("the page is ready", async || listed(&as_browser().await.1) == 3).await;
    });
}
