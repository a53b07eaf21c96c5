//! Follows the dashboard's links and forms, over plain HTTP.

use lapin_outbox::Outbox;
use lapin_outbox::dashboard::{self, Access};

use super::{TestDb, http, until};

/// A dashboard's URL.
pub struct Pages(pub String);

/// The target of the link or form whose tag has `marker`, or whose text begins so.
pub fn target(page: &str, marker: &str) -> String {
    let at = page.find(marker).unwrap_or_else(|| panic!("no {marker} in {page}"));
    let tag = &page[page[..at].rfind("<a ").max(page[..at].rfind("<form ")).unwrap()..];
    let query = tag.split_once("=\"?").unwrap().1.split('"').next().unwrap();
    format!("?{}", query.replace("&amp;", "&"))
}

/// What a person reads in the page's content, with one space wherever there are tags.
pub fn words(page: &str) -> String {
    let content = page.split_once("<main").unwrap_or_else(|| panic!("no content in {page}")).1;
    let texts = content.split('<').filter_map(|piece| Some(piece.split_once('>')?.1));
    texts.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ").replace("&quot;", "\"")
}

#[track_caller]
pub fn assert_says(page: &str, parts: &[&str]) {
    let words = words(page);
    for part in parts {
        assert!(words.contains(part), "no {part:?} in {words}");
    }
}

/// How many messages a page lists.
pub fn listed(page: &str) -> usize {
    page.matches("data-heading=\"Id\"").count()
}

impl Pages {
    /// Serves the dashboard as part of an application.
    pub async fn nested<DB: TestDb>(outbox: Outbox<DB>, access: Access) -> Self {
        let app = axum::Router::new().nest("/admin/outbox", dashboard::router(outbox, access));
        Self(Self::serve(app).await + "/admin/outbox")
    }

    pub async fn open<DB: TestDb>(outbox: &Outbox<DB>) -> Self {
        Self::nested(outbox.clone(), Access::already_behind_my_own_login()).await
    }

    /// Returns the application's URL.
    pub async fn serve(app: axum::Router) -> String {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, app).into_future());
        url
    }

    /// `args` are curl's.
    pub async fn request(&self, query: &str, args: &[&str]) -> (u16, String) {
        http(&format!("{}{query}", self.0), args).await
    }

    pub async fn get(&self, query: &str) -> String {
        let (status, page) = self.request(query, &[]).await;
        assert_eq!(status, 200, "{query}: {}", page.rsplit("</style>").next().unwrap());
        page
    }

    pub async fn follow(&self, page: &str, marker: &str) -> String {
        self.get(&target(page, marker)).await
    }

    /// Loads a page until it says `part`.
    pub async fn until(&self, query: &str, part: &str) -> String {
        let mut page = String::new();
        until(&format!("{query} says {part:?}"), async || {
            page = self.request(query, &[]).await.1;
            words(&page).contains(part)
        })
        .await;
        page
    }

    /// Sends the form of a confirmation's page, with these `name=value` fields, and returns the response.
    pub async fn submit(&self, confirmation: &str, fields: &[&str]) -> (u16, String) {
        let fields = fields.iter().flat_map(|field| ["--data-urlencode", field]);
        let args: Vec<_> = ["-XPOST"].into_iter().chain(fields).collect();
        self.request(&target(confirmation, "method=\"post\""), &args).await
    }

    /// Submits, follows the redirect, and returns the page that says how the change ended.
    pub async fn confirm(&self, confirmation: &str, fields: &[&str]) -> String {
        let (status, response) = self.submit(confirmation, fields).await;
        assert_eq!(status, 303, "{}", words(&response));
        let mut page = String::new();
        until("the change ends", async || {
            page = self.get(location(&response)).await;
            !words(&page).starts_with("Under way")
        })
        .await;
        page
    }
}

pub fn location(redirect: &str) -> &str {
    redirect.lines().find_map(|line| line.strip_prefix("location: ")).expect("a redirect")
}
